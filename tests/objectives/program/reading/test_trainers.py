"""Small logs in the shapes of public trainers. Each gives its validation curve.

Where the plain `read` is refused, the test follows the refusal's first suggestion.
"""

import json

import pytest

from tests.logs import read_log, refusal, suggested_curves

CURVE = [41.5, 62.25, 58.0]
LOSSES = [0.9, 0.5, 0.5, 0.7]
OTHER = [70.0, 80.0, 90.0]


def first_suggestion(log, metric, read=None, **options):
    return suggested_curves(log, metric, read, **options)[0]


@pytest.mark.parametrize("read", [None, "Acc@1: {Acc@1}"])
def test_timm(read):
    log = []
    for epoch, (whole, averaged) in enumerate(zip(CURVE, OTHER, strict=True)):
        log.append(f"Train: {epoch} [   0/390 (  0%)]  Loss: 2.31 (2.31)  LR: 1.000e-02")
        for name, mean in (("Test", whole), ("Test (EMA)", averaged)):
            for batch, this, so_far in ((0, 99.0, 99.0), (50, 12.5, 50.0), (78, 100.0, mean)):
                log.append(
                    f"{name}: [{batch:>4d}/78]  Time: 0.011 (0.016)  Loss:   1.283 ( 0.812)  "
                    f"Acc@1: {this:>7.3f} ({so_far:>7.3f})  Acc@5: 100.000 (100.000)"
                )
    log += ["*** Best metric: 90.0 (epoch 2)"]
    assert suggested_curves(log, "Acc@1", read) == [CURVE, OTHER]


def test_timms_closing_list_of_its_best_epochs_is_no_curve():
    ranked = [{"epoch": epoch, "validation": {"top1": CURVE[epoch]}} for epoch in (0, 2, 1)]
    assert "out of order" in refusal(json.dumps(ranked, indent=4), "top1")


def test_timms_summary(tmp_path):
    rows = [f"{epoch},2.0,1.0,{top1},0.01" for epoch, top1 in enumerate(CURVE)]
    (tmp_path / "summary.csv").write_text(
        "\r\n".join(["epoch,train_loss,eval_loss,eval_top1,lr", *rows])
    )
    assert read_log("", "eval_top1", {"csv": "**/summary.csv"}, tmp_path).curve == CURVE


def test_ultralytics(tmp_path):
    heading = "\r\x1b[K   Class  Images  Box(P  R  mAP50  mAP50-95): 100% ━━━━━━ 3/3 2it/s 0.1s"
    log = []
    for epoch, score in enumerate(CURVE, 1):
        log += [
            f"\r\x1b[K   {epoch}/3   0G  0.88  0.71  1.09  4  64: 100% ━━━━━━ 64/64 12.9it/s 5.0s"
        ]
        log += [heading, f"     all   24   24   0.983   1   0.995   {score}"]
    log += ["3 epochs completed in 0.007 hours.", "Validating out/weights/best.pt...", heading]
    log += ["     all   24   24   0.98   1   0.995   62.5", "  football   12   12   1   1   1   99"]
    result = read_log(log, "map", "all {images} {boxes} {p} {r} {map50} {map}")
    assert result.curve == CURVE and result.final["map"] == 62.5

    rows = [f"{epoch:>23},{score:>23}" for epoch, score in enumerate(CURVE, 1)]
    (tmp_path / "results.csv").write_text("\n".join([f"{'epoch':>23},   metrics/mAP50(B)", *rows]))
    assert read_log("", "metrics/mAP50(B)", {"csv": "results.csv"}, tmp_path).curve == CURVE


@pytest.mark.parametrize("read", [None, "loss {loss}"])
def test_fairseq(read):
    log = []
    for epoch, loss in enumerate(CURVE, 1):
        at, updates = f"2026-01-0{epoch} 10:00:00 | INFO", f"num_updates {13 * epoch}"
        log.append(
            f"{at} | train_inner | epoch 00{epoch}:   5 / 13 loss=5.7, num_updates={13 * epoch - 8}"
        )
        for subset, value in (("valid", loss), ("test", loss - 1)):
            best = f" | best_loss {min(CURVE[:epoch])}" if epoch > 1 else ""
            log.append(
                f"{at} | {subset} | epoch 00{epoch} | valid on '{subset}' subset | loss {value} "
                f"| ppl 17.1 | {updates}{best}"
            )
        log.append(f"{at} | train | epoch 00{epoch} | loss 1.5 | ppl 3 | {updates}")
    assert first_suggestion(log, "loss", read) == CURVE


def test_fairseqs_json():
    records = [{"epoch": n, "valid_loss": str(loss)} for n, loss in enumerate(CURVE, 1)]
    log = [f"2026-01-01 10:00:00 | INFO | valid | {json.dumps(record)}" for record in records]
    assert read_log(log, "valid_loss").curve == CURVE


def test_detectron2(tmp_path):
    log, records = [], []
    for n, ap in enumerate(CURVE, 1):
        at = f"[12/29 22:4{n}:07 d2"
        log += [f"{at}.utils.events]:  eta: 0:00:04  iter: {40 * n - 1}  total_loss: 1.2"]
        log += [f" Average Precision  (AP) @[ IoU=0.50:0.95 | area=   all ] = {ap / 100:.3f}"]
        log += [f"{at}.evaluation.testing]: copypaste: AP,AP50,APs"]
        log += [f"{at}.evaluation.testing]: copypaste: {ap:.4f},50.1385,nan"]
        records += [{"iteration": 40 * n - 21, "total_loss": 1.2}]
        records += [{"bbox/AP": ap, "bbox/APs": float("nan"), "iteration": 40 * n - 1}]
    (tmp_path / "metrics.json").write_text("".join(f"{json.dumps(r)}\n" for r in records))
    assert read_log(log, "ap", "copypaste: {ap},").curve == CURVE
    rows = read_log("", "bbox/AP", {"jsonl": "metrics.json"}, tmp_path).rows
    assert [(row["step"], row["bbox/AP"]) for row in rows] == list(
        zip([39, 79, 119], CURVE, strict=True)
    )


@pytest.mark.parametrize("read", [None, "Acc@1 {acc1}"])
def test_torchvision(read):
    log = []
    for epoch, (whole, averaged) in enumerate(zip(CURVE, OTHER, strict=True)):
        for batch in (0, 10):
            log.append(f"Epoch: [{epoch}]  [{batch:2}/20]  eta: 0:00:01  acc1: 12.5000 (22.5000)")
        for name, mean in (("Test: ", whole), ("Test: EMA", averaged)):
            log.append(f"{name}  [0/4]  eta: 0:00:00  loss: 2.41 (2.41)  acc1: 99.0000 (99.0000)")
            log.append(f"{name} Acc@1 {mean:.3f} Acc@5 93.333")
    assert suggested_curves(log, "acc1", read) == [CURVE, OTHER]


@pytest.mark.parametrize("read", [None, "Acc@1 {Acc@1}"])
def test_pytorchs_imagenet_example(read):
    log, meters = [], "\tTime  0.064 ( 0.070)\tLoss 2.4544e+00 (2.1664e+00)\tAcc@1 100.00 ( 20.00)"
    for epoch, whole in enumerate(CURVE):
        log += [f"Epoch: [{epoch}][{batch:2}/12]{meters}" for batch in (1, 11)]
        log += [f"Test: [{batch}/8]{meters}" for batch in (1, 7)]
        log += [f" *   Acc@1 {whole:.3f} Acc@5 93.333"]
    assert suggested_curves(log, "Acc@1", read) == [CURVE]


@pytest.mark.parametrize("verbose", [1, 2])
def test_keras(verbose):
    def bar(final):
        if verbose == 2:
            return f"8/8 - 1s - 20ms/step - {final}\n"
        draws = [f"{n}/8 ━━━━━━━━━━ 0s 20ms/step - loss: 0.0{n}" for n in (1, 4, 8)]
        return (
            "".join(f"{chr(8) * 40}\r\x1b[1m{draw}" for draw in draws)
            + f"{{}}\r8/8 ━━━━━━━━━━ 1s 20ms/step - {final}\n"
        )

    log = ""
    for epoch, loss in enumerate(LOSSES, 1):
        saved = f"\nEpoch {epoch}: val_loss improved from 1.00000 to {loss}, saving model\n"
        line = bar(f"loss: {epoch}.0 - val_loss: {loss:.4f}")
        log += f"Epoch {epoch}/4\n" + line.format(saved if epoch < 3 else "")
    log += bar("loss: 0.1").format("")
    assert read_log(log, "val_loss").curve == LOSSES
    result = read_log(log, "loss")
    assert result.curve == [1, 2, 3, 4] and result.final["loss"] == 0.1


def test_transformers():
    log = []
    for epoch, loss in enumerate(LOSSES, 1):
        log += [str({"loss": "0.6428", "learning_rate": "0.0003", "epoch": str(epoch - 0.5)})]
        log += [str({"eval_loss": str(loss), "eval_runtime": "0.264", "epoch": str(epoch)})]
    log += [str({"train_runtime": "5.665", "train_loss": "0.2796", "epoch": "4"})]
    log += ["***** eval metrics *****", "  epoch     =  4.0", "  eval_loss =  0.1"]
    for read in (None, "'eval_loss': '{eval_loss}'"):
        assert read_log(log, "eval_loss", read).curve == LOSSES
    assert read_log(log, "final/eval_loss").final["eval_loss"] == 0.1


def test_transformers_with_two_evaluation_sets():
    log = [
        str({f"eval_{name}_loss": str(curve[n]), "epoch": str(0.75 * (n + 1))})
        for n in range(3)
        for name, curve in (("a", CURVE), ("b", OTHER))
    ]
    assert suggested_curves(log, "eval_loss") == [CURVE, OTHER]
    assert [row["eval_b_loss"] for row in read_log(log, "eval_a_loss").rows] == OTHER


@pytest.mark.parametrize("is_drawn_at_the_end", [True, False])
def test_lightnings_rich_bar(is_drawn_at_the_end):
    def draw(epoch, batch, loss):
        shown = "" if loss is None else f" val_loss: {loss:.3f}"
        return f"\r\x1b[2KEpoch {epoch}/3  ━━━━╺━━━ {batch}/10 0:00:00 • 0:00:01 9.5it/s{shown}"

    log, shown = draw(0, 0, 0.001), None  # the sanity check's value
    for epoch, loss in enumerate(LOSSES):
        log += "".join(draw(epoch, batch, shown) for batch in (0, 1, 5, 10))
        log += "\nValidation ━━━━ 1/4 0:00:00 • -:--:-- 0.00it/s\r\x1b[2K\x1b[1A"
        shown = loss
        log += draw(epoch, 10, shown) if is_drawn_at_the_end or epoch == 3 else ""
    assert read_log(log + "\n", "val_loss").curve == LOSSES


def test_lightnings_tqdm_bar_with_two_evaluations_an_epoch():
    def draw(epoch, batch, loss):
        shown = "" if loss is None else f", val_loss={loss:.3f}"
        return (
            f"\rEpoch {epoch}: {batch}0%|██  | {batch}/10 [00:00<00:00, 5.03it/s, v_num=0{shown}]"
        )

    log, shown, losses = "", None, iter([0.9, 0.5, 0.6, 0.7])
    for epoch in range(2):
        for batches in ((0, 1, 5), (6, 10)):
            log += "".join(draw(epoch, batch, shown) for batch in batches)
            log += "\n\rValidation DataLoader 0: 100%|████| 4/4 [00:00<00:00, 9.3it/s]\x1b[A"
            shown = next(losses)
            log += draw(epoch, batches[-1], shown)
        log += draw(epoch, 0, shown)
    assert read_log(log + "\n", "val_loss").curve == [0.9, 0.5, 0.6, 0.7]


def test_lightnings_csv_with_a_validation_after_the_fit(tmp_path):
    rows = ["epoch,step,train_loss,val_loss"]
    for epoch, loss in enumerate(LOSSES):
        rows += [f"{epoch},{10 * epoch + 9},1.3,", f"{epoch},{10 * epoch + 9},,{loss}"]
    (tmp_path / "metrics.csv").write_text("\n".join([*rows, "4,40,,0.1\n"]))
    result = read_log("", "val_loss", {"csv": "**/metrics.csv"}, tmp_path)
    assert result.curve == LOSSES and result.final["val_loss"] == 0.1


def test_stable_baselines3():
    log, rule = [], "-" * 33
    for n, reward in enumerate(CURVE, 1):
        log += [rule, "| rollout/           |      |", "|    ep_rew_mean     | 99   |"]
        log += [f"|    total_timesteps | {256 * n - 9} |", rule]
        log += [f"Eval num_timesteps={256 * n}, episode_reward={reward:.2f} +/- 1.50"]
        log += [rule, "| eval/              |      |", f"|    mean_reward     | {reward} |"]
        log += ["| time/              |      |", f"|    total_timesteps | {256 * n} |", rule]
    assert read_log(log, "episode_reward").curve == CURVE
    assert first_suggestion(log, "eval/mean_reward") == CURVE
    rows = read_log(log, "r", ["mean_reward | {r}", "total_timesteps | {step}"]).rows
    assert [row["step"] for row in rows] == [256, 512, 768]


def test_lightgbm_with_three_sets_and_early_stopping():
    log = [
        f"[{n}]\ttraining's auc: 0.9{n}\tvalid_1's auc: {one}\tvalid_2's auc: {two}"
        for n, (one, two) in enumerate(zip(CURVE, OTHER, strict=True), 1)
    ]
    log += ["Early stopping, best iteration is:", log[1]]
    assert suggested_curves(log, "auc") == [CURVE, OTHER, [0.91, 0.92, 0.93]]


def test_xgboost():
    log = [f"[{n}]\tvalidation_0-auc:{OTHER[n]}\tvalidation_1-auc:{CURVE[n]}" for n in range(3)]
    assert read_log(log, "validation_1-auc").curve == CURVE
    assert suggested_curves(log, "auc") == [OTHER, CURVE]
