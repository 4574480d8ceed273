import numpy as np
import pytest

from co_jax import collapse
from co_jax.collapse import Episode


def rows_of(curve, first=1):
    """Rows from percentages "PGD/attack/clean/FGSM". Clean is 90, and FGSM the attack's."""
    rows = []
    for epoch, text in enumerate(curve.split(), first):
        pgd, attack, *more = (float(part) / 100 for part in text.split("/"))
        clean, fgsm = [*more, *[0.9, attack][len(more) :]]
        rows.append(
            {
                "epoch": epoch,
                "clean_accuracy": clean,
                "fgsm_accuracy": fgsm,
                "pgd_accuracy": pgd,
                "training_attack_accuracy": attack,
            }
        )
    return rows


CURVES = {
    "a dip": ("47.6/49.6 27.3/34.1 44.6/49.7", []),
    "a deep dip": ("35/40 12/17 36/41", []),
    "a sudden collapse": ("45.2/57.0 5.1/76.6", [Episode(1, 2, None)]),
    "a gap of just 20 points": ("25/30 10/30", [Episode(1, 2, None)]),
    "a wide gap, with PGD over half": ("50/95 48/95", []),
    "a slow collapse": ("30/45 42/55 38/57 33/58 27/60 15/60 0/62", [Episode(2, 5, None)]),
    "from the first epoch": ("0/95 0/97", [Episode(None, 1, None)]),
    "from the first epoch, with a narrow gap": ("0/12/30 1/39/40", [Episode(None, 1, None)]),
    "a narrow gap": ("22/30 32/38 30/36 0/12/45 0/28/50", [Episode(2, 4, None)]),
    "right only under attack": ("30/50 0/99/15", [Episode(1, 2, None)]),
    "untrained": ("0/2/10 0/11/11", []),
    "diverged": ("40/50 11/11/11 10/10/10", []),
    "a dip in FGSM accuracy": ("40/50 0/80 0/3 2/4 0/70", [Episode(1, 2, None)]),
    "FGSM accuracy dips to meet PGD": ("60/70 0/80 30/80 30/50", [Episode(1, 2, None)]),
    "diverged after a collapse": ("40/50 0/80 11/11/11", [Episode(1, 2, None)]),
    "a recovery": ("40/50 0/80 45/55", [Episode(1, 2, 3)]),
    "a relapse": ("70/75 0/80 45/55 50/60 48/70 2/90", [Episode(1, 2, 3), Episode(4, 6, None)]),
    "a weak attack": ("12/40/45/14 19/55/62/24 25/70/83/36 19/72/87/35", []),
    "a weak attack, and no robustness": ("4/60/70/9 1/80/90/12 0/85/93/14", []),
    "a weak attack, then a fall": ("30/85/88/42 20/88/90/40 3/90/92/30", [Episode(1, 3, None)]),
    "a weak attack, and a dip": ("25/70/83/36 11/60/75/20 24/70/83/35", [Episode(1, 2, 3)]),
    "a weak attack, and FGSM fooled": ("8/70/80/15 0/90/90/80", [Episode(1, 2, None)]),
    "FGSM accuracy falls too": ("84/94/97/87 8/100/96/36 1/100/95/12", [Episode(1, 2, None)]),
    "FGSM accuracy is low from the start": ("8/100/96/36 1/100/95/12", [Episode(None, 1, None)]),
    "a weak attack, then a leak": ("9/40/50/25 0/95/85/60", [Episode(1, 2, None)]),
    "a weak attack, and a low dip": ("12/70/83/30 1/25/35/5 10/72/85/30", [Episode(1, 2, 3)]),
    "FGSM accuracy alone falls": ("0/90/92/85 1/90/92/40", [Episode(None, 1, None)]),
    "half of the way back": ("40/60/80/48 0/90/90/80 21/90/90/50", [Episode(1, 2, None)]),
    "a NaN": ("40/50 nan/nan 0/80", [Episode(1, 3, None)]),
}


@pytest.mark.parametrize(("curve", "expected"), CURVES.values(), ids=CURVES)
def test_episodes(curve, expected):
    rows = rows_of(curve)
    assert collapse.episodes(rows) == expected
    lasts = expected and expected[-1].recovery_epoch is None
    assert collapse.collapse_epoch(rows) == (expected[-1].collapse_epoch if lasts else None)


def test_a_fork_may_start_at_any_epoch():
    assert collapse.episodes(rows_of("45/57 5/77", first=12)) == [Episode(12, 13, None)]


def test_an_untrained_model_is_neither_a_collapse_nor_an_onset():
    assert collapse.episodes(rows_of("0/50/50 0/90", first=0)) == [Episode(None, 1, None)]


def test_standard_training_gets_no_verdict():
    rows = [row | {"training_attack_accuracy": None} for row in rows_of("20/60 0/60")]
    assert collapse.episodes(rows) == []
    assert collapse.Detector(rows).epochs_to_keep() == set()
    assert collapse.verdict(rows).startswith("No verdict: the run has no training attack")


@pytest.mark.parametrize(
    ("curve", "start"),
    [
        ("", "No verdict: no epoch"),
        ("40/50", "No collapse: at epoch 1 accuracy is 40.0% against PGD and 50.0%"),
        ("10/10/10", "No collapse, but clean accuracy is only 10.0%"),
        ("19/72/87/35", "No collapse, but the training attack is too weak for this radius"),
        ("0/90", "Collapsed from the first measurement, at epoch 1"),
        ("45.2/57 5/77", "Collapsed in epoch 2, after PGD accuracy peaked at 45.2% in epoch 1"),
        ("40/50 0/80 45/55", "Collapsed in epoch 2 and recovered in epoch 3"),
        ("40/50 0/80 45/55 0/80", "Collapsed in epoch 4 (2 episodes in all)"),
    ],
)
def test_verdict(curve, start):
    assert collapse.verdict(rows_of(curve)).startswith(start)


def test_patience_counts_epochs_after_the_lasting_collapse():
    rows = rows_of("40/50 0/80 45/55 0/80 0/80 0/80")
    stays = [collapse.Detector(rows[:count]).stays_collapsed(2) for count in range(7)]
    assert stays == [False] * 6 + [True]


def test_keeps_the_onset_and_both_sides():
    rows = rows_of("30/45 42/55 38/57 33/58 10/60 5/60 0/62")
    assert collapse.Detector(rows[:4]).epochs_to_keep() == {2, 4}
    assert collapse.Detector(rows).epochs_to_keep() == {2, 4, 5, 7}


@pytest.mark.parametrize("seed", range(3))
def test_a_flickering_run_keeps_few_epochs_and_never_wants_one_back(seed):
    rows = rows_of(" ".join(f"{p}/80" for p in np.random.default_rng(seed).integers(0, 80, 150)))
    on_disk = set()
    for epoch in range(1, len(rows) + 1):
        wanted = collapse.Detector(rows[:epoch]).epochs_to_keep()
        assert wanted <= on_disk | {epoch}
        assert len(wanted) <= 17
        on_disk = wanted
    found = collapse.episodes(rows)
    assert len(found) > 20
    assert {found[0].collapse_epoch, found[-1].collapse_epoch, found[-1].onset_epoch} <= on_disk
