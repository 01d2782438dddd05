"""Five-fold cross-validation of a support-vector machine, with no PyTorch: studies/kfold.yaml.

The study has `repeats: 5`, so this is called once for each fold, and a trial's value is their mean.
The 8x8 images are the UCI digits (E. Alpaydin and C. Kaynak), which ship with scikit-learn.
"""

from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import SVC

import trialwatch

images, labels = load_digits(return_X_y=True)
folds = list(StratifiedKFold(5, shuffle=True, random_state=0).split(images, labels))


def train(run: trialwatch.Run, c: float, gamma: float) -> None:
    fitted, held_out = folds[run.repeat]
    model = SVC(C=c, gamma=gamma).fit(images[fitted], labels[fitted])
    run.log("val", acc=model.score(images[held_out], labels[held_out]))
