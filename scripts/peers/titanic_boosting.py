"""scikit-learn's gradient boosting on the Titanic, over the folds of a run. Prints both accuracies.

python scripts/peers/titanic_boosting.py data/titanic/train.csv runs/titanic
"""

import sys
from pathlib import Path

import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import PredefinedSplit, cross_val_predict


def main(train: Path, run: Path) -> None:
    table, ours = pd.read_csv(train), pd.read_csv(run / "out_of_fold.csv")
    inputs = table[["Pclass", "Sex", "Age", "SibSp", "Parch", "Fare", "Embarked"]]
    inputs = inputs.astype({"Sex": "category", "Embarked": "category"})
    model = HistGradientBoostingClassifier(categorical_features="from_dtype", random_state=0)
    theirs = cross_val_predict(model, inputs, table["Survived"], cv=PredefinedSplit(ours["fold"]))
    for name, guesses in (("jaxtrain", ours["prediction"]), ("scikit-learn", theirs)):
        print(f"{name} {(guesses == table['Survived']).mean():.4f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
