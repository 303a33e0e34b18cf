"""As much of `google.colab` as the notebooks use."""
