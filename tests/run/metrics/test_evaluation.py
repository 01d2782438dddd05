import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn import datasets, metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trialwatch import Run, classification, evaluate, regression, retrieval_recall


def loader_of(x, y, size=100):
    assert len(x) % size  # an uneven last batch
    return DataLoader(TensorDataset(torch.tensor(x).float(), torch.tensor(y)), size)


@pytest.fixture(scope="module")
def digits():
    torch.manual_seed(0)
    x, y = datasets.load_digits(return_X_y=True)
    return nn.Sequential(nn.Linear(64, 10), nn.Dropout()), loader_of(x / 16, y), y


@pytest.mark.lengthy
def test_classification_agrees_with_scikit_learn_and_torchmetrics(digits):
    import torchmetrics  # it imports Transformers, for seconds

    model, loader, y = digits
    own = torchmetrics.F1Score("multiclass", num_classes=10, average="macro")
    whole_set = {
        "f1": own,
        "auc": lambda o: metrics.roc_auc_score(o["labels"], o["probabilities"], multi_class="ovr"),
        "pair": lambda o: {"n": len(o["labels"])},
    }
    result = evaluate(model, loader, classification, metrics=whole_set)
    scores = model[0](loader.dataset.tensors[0]).softmax(1).detach().numpy()
    assert result.metrics == pytest.approx(
        {
            "loss": metrics.log_loss(y, scores),
            "acc": metrics.accuracy_score(y, scores.argmax(1)),
            "top5": metrics.top_k_accuracy_score(y, scores, k=5),
            "f1": metrics.f1_score(y, scores.argmax(1), average="macro"),
            "auc": metrics.roc_auc_score(y, scores, multi_class="ovr"),
            "pair/n": len(y),
        },
        rel=1e-5,
    )
    assert result.higher_is_better == {"loss": False, "acc": True, "top5": True, "f1": True}
    assert np.array_equal(result.outputs["labels"], y)
    assert np.array_equal(result.outputs["predictions"], scores.argmax(1))
    assert own.update_count == 0


@pytest.mark.lengthy
@pytest.mark.parametrize("logits", [1, 2])
def test_two_classes(logits):
    import torchmetrics  # it imports Transformers, for seconds

    x, y = datasets.load_breast_cancer(return_X_y=True)
    auc = {"auc": torchmetrics.AUROC("binary")}
    loader = loader_of(x / x.max(0), y)
    result = evaluate(nn.Linear(30, logits), loader, classification, metrics=auc)
    positive = result.outputs["probabilities"][:, 1]
    assert result.metrics["auc"] == pytest.approx(metrics.roc_auc_score(y, positive), abs=1e-5)
    assert result.metrics["loss"] == pytest.approx(metrics.log_loss(y, positive), rel=1e-5)
    assert "top5" not in result.metrics


def test_regression_does_not_broadcast():
    x, y = datasets.load_diabetes(return_X_y=True)
    result = evaluate(nn.Linear(10, 1), loader_of(x, y), regression)
    predictions = result.outputs["predictions"]
    assert result.metrics["loss"] == pytest.approx(metrics.mean_squared_error(y, predictions))
    assert result.metrics["mae"] == pytest.approx(metrics.mean_absolute_error(y, predictions))
    assert result.higher_is_better == {"loss": False, "mae": False}


def test_a_model_with_its_own_loss_and_inference():
    class Own(nn.Module):
        def loss(self, batch):
            return batch.mean()

        def inference(self, batch):
            error = {"value": 1, "higher_is_better": False}
            return {"score": batch.max(), "error": error, "output": {"x": batch.bfloat16()}}

    result = evaluate(Own(), [torch.ones(3), torch.tensor([5.0])])
    assert result.metrics == {"loss": 2, "score": 2, "error": 1}
    assert result.higher_is_better == {"loss": False, "score": True, "error": False}
    assert list(result.outputs["x"]) == [1, 1, 1, 5]


def test_modes_come_back_after_an_error():
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(2).eval())

    def step(model, batch):
        assert not torch.is_grad_enabled()
        assert not any(module.training for module in model.modules())
        raise KeyError

    with pytest.raises(KeyError):
        evaluate(model, [0], step)
    assert [module.training for module in model.modules()] == [True, True, False]


def test_mistakes_are_explained():
    model = nn.Linear(1, 1)
    with pytest.raises(ValueError, match="empty"):
        evaluate(model, [], classification)
    with pytest.raises(ValueError, match="batch_size"):
        evaluate(model, [0], lambda m, b: {"loss": 1})
    with pytest.raises(TypeError, match="eval_step"):
        evaluate(model, [0])


def test_run_evaluate_keeps_its_interval_and_replaces_an_earlier_call():
    def step(model, batch):
        return {"batch_size": 1, "loss": batch, "other": 0, "output": {"x": [batch]}}

    run = Run()
    for epoch in run.epochs(6):
        run.evaluate(None, [99], step, interval=3, offset=1)
        result = run.evaluate(None, [epoch], step, interval=3, offset=1)
    assert [row.get("val/loss") for row in run.history] == [0, None, None, 3, None, 5]
    assert (run.best, result.outputs) == ({"val/loss": 0}, {})
    assert run.evaluate(None, [7], step, interval=4).metrics["loss"] == 7


def test_retrieval_recall_agrees_with_a_full_sort(monkeypatch):
    monkeypatch.setattr("trialwatch._run.metrics.steps.SCORES_AT_ONCE", 7 * 50)
    random = np.random.default_rng(0)
    images = random.normal(size=(50, 4))
    texts = 9 * (images + random.normal(size=(50, 4)) / 2)
    scores = metrics.pairwise.cosine_similarity(images, texts)
    for k in (1, 5):
        assert retrieval_recall(images, texts, k) == {
            "i2t_recall": metrics.top_k_accuracy_score(range(50), scores, k=k),
            "t2i_recall": metrics.top_k_accuracy_score(range(50), scores.T, k=k),
        }
    assert retrieval_recall(np.ones((9, 2)), np.ones((9, 2)))["i2t_recall"] == 0
    run = Run()
    run.log("val", **retrieval_recall(images, texts))
    run.end_epoch()
    assert run.best.keys() == {"val/i2t_recall", "val/t2i_recall"}


@pytest.mark.slow
def test_fifty_thousand_pairs_fit_in_a_gigabyte():
    code = (
        "import torch, trialwatch; x = torch.randn(50_000, 8);"
        "print(trialwatch.retrieval_recall(x, x)['t2i_recall'],"
        "open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    recall, kilobytes = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert float(recall) == 1
    assert int(kilobytes) < 1_000_000


def test_labels_of_other_shapes():
    def scores(logits, labels):
        return evaluate(lambda x: x, [(torch.tensor(logits), torch.tensor(labels))], classification)

    assert scores([3.0, -3.0], [0.9, 0.2]).metrics["acc"] == 1
    assert scores(3.0, [1]).metrics["acc"] == 1
    assert scores([[0.0, 1, 0]], [[1]]).metrics["acc"] == 1
    ignored = scores([[0.0, 1, 0]] * 2, [1, -100])
    assert (ignored.metrics["acc"], list(ignored.outputs["labels"])) == (1, [1])
    with pytest.raises(ValueError, match="several labels"):
        scores([[0.0, 1, 1]], [[0, 1, 1]])
