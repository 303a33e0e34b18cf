"""`jaxtrain train`, from a checkout: python scripts/train.py --config configs/digits.yaml"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from jaxtrain.cli.main import main

    main(["train", *sys.argv[1:]])
