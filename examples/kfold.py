"""Five-fold cross-validation of a support-vector machine, with no PyTorch: studies/kfold.yaml.

The 8x8 images are the UCI digits (E. Alpaydin and C. Kaynak), which ship with scikit-learn.
"""

from statistics import fmean

from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import SVC

import trialwatch

images, labels = load_digits(return_X_y=True)
folds = list(StratifiedKFold(5, shuffle=True, random_state=0).split(images, labels))


def train(run: trialwatch.Run, c: float, gamma: float) -> float:
    for fold in run.epochs(len(folds)):  # a row a fold
        fitted, held_out = folds[fold]
        model = SVC(C=c, gamma=gamma).fit(images[fitted], labels[fitted])
        run.log("val", acc=model.score(images[held_out], labels[held_out]))
    return fmean(row["val/acc"] for row in run.history)  # the luckiest fold is not a score
