from jaxtrain.cli.main import main

main()
