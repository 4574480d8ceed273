import numpy as np
import pytest

from co_jax import collapse
from co_jax.collapse import Detector, Episode
from co_jax.metrics import with_sample
from tests import curves


def rows_of(curve, first=1, images=1000, chance=0.1):
    return curves.rows_of(curve, first, monitored_images=images, chance=chance)


CURVES = {
    "a dip": ("47.6/49.6 27.3/34.1 44.6/49.7", [], "robust"),
    "a deep dip": ("35/40 12/17 36/41", [], "robust"),
    "a sudden collapse": ("45.2/57.0 5.1/76.6", [Episode(1, 2, None)], "collapsed"),
    "a wide gap, with no fall": ("40/95 38/95", [], "robust"),
    "a slow collapse": (
        "30/45 42/55 38/57 33/58 27/60 15/60 0/62",
        [Episode(3, 6, None)],
        "collapsed",
    ),
    "a point an epoch": (
        " ".join(f"{50 - epoch}/80" for epoch in range(40)),
        [Episode(7, 27, None)],
        "collapsed",
    ),
    "from the first epoch": ("0/95 0/97", [], "never_robust"),
    "a narrow gap": ("22/30 32/38 30/36 0/12/45 0/28/50", [Episode(3, 4, None)], "collapsed"),
    "right only under attack": ("30/50 0/99/10", [Episode(1, 2, None)], "collapsed"),
    "untrained": ("0/2/10 0/11/11", [], "learned_nothing"),
    "diverged": ("40/50 11/11/11 10/10/10", [], "learned_nothing"),
    "a dip in both": ("40/50 0/80 0/3 2/4 0/70", [Episode(1, 2, None)], "collapsed"),
    "diverged after a collapse": ("40/50 0/80 11/11/11", [Episode(1, 2, None)], "collapsed"),
    "a recovery": ("40/50 0/80 45/55", [Episode(1, 2, 3)], "robust"),
    "half of the way back": ("40/60 0/90 21/90", [Episode(1, 2, None)], "collapsed"),
    "a lower level, with no gap": ("80/90 0/95 35/45", [Episode(1, 2, 3)], "robust"),
    "a relapse": (
        "70/75 0/80 45/55 50/60 48/70 2/90",
        [Episode(1, 2, 3), Episode(5, 6, None)],
        "collapsed",
    ),
    "a weak attack": ("12/40/45 19/55/62 25/70/83 19/72/87", [], "robust"),
    "a weak attack, and no robustness": ("4/60/70 1/80/90 0/85/93", [], "never_robust"),
    "a weak attack, then a fall": ("30/85 20/88 3/90", [Episode(1, 3, None)], "collapsed"),
    "a NaN": ("40/50 nan/nan 0/80", [Episode(1, 3, None)], "collapsed"),
}


@pytest.mark.parametrize(("curve", "episodes", "outcome"), CURVES.values(), ids=CURVES)
def test_episodes_and_outcome(curve, episodes, outcome):
    rows = rows_of(curve)
    assert (collapse.episodes(rows), collapse.outcome(rows)) == (episodes, outcome)
    lasting = episodes[-1].collapse_epoch if outcome == "collapsed" else None
    assert collapse.collapse_epoch(rows) == lasting


@pytest.mark.parametrize("is_told", [True, False])
@pytest.mark.parametrize("name", curves.RUNS)
def test_real_runs_raise_no_false_alarm(name, is_told):
    curve, (images, chance, outcome) = curves.RUNS[name]
    rows = curves.rows_of(curve, out_of=images)
    sample = (images, chance) if is_told else ()
    assert collapse.outcome(rows, *sample) == outcome
    assert collapse.episodes(rows, *sample) == []
    is_lost = [Detector(rows[:end], *sample).is_lost(3) for end in range(len(rows) + 1)]
    assert any(is_lost) == (name == "early_fall")


def test_the_sample_is_inferred_from_plain_rows():
    curve, (images, chance, _) = curves.RUNS["peak_then_fall"]
    row = with_sample(curves.rows_of(curve, out_of=images))[-1]
    assert (row["monitored_images"], row["chance"]) == (images, pytest.approx(chance, abs=1e-3))
    # At a tiny radius no attack moves a good model either.
    assert collapse.outcome(curves.rows_of("91/91/91 97/97/97 97/97/97")) == "robust"


@pytest.mark.parametrize(
    ("curve", "images", "chance", "outcome"),
    [
        ("8/9/19 0/19/19", 1000, 0.005, "collapsed"),
        ("80/85 48/95", 1000, 0.5, "collapsed"),
        ("20/30 2/40", 1000, 0.1, "collapsed"),
        ("20/30 2/40", 50, 0.1, "never_robust"),
        ("100/100/100", 2, 0.5, None),
    ],
)
def test_chance_and_the_samples_size_matter(curve, images, chance, outcome):
    assert collapse.outcome(curves.rows_of(curve), images, chance) == outcome


def test_the_strong_attack_and_its_noise_count_where_a_row_has_them():
    first, second = rows_of("70/90 60/99")
    assert collapse.outcome([first, second]) == "robust"
    first |= {"strong_attack_accuracy": 0.65}
    assert collapse.outcome([first, second | {"strong_attack_accuracy": 0.01}]) == "collapsed"
    sampled = [
        first | {"strong_attack_accuracy": 0.18, "strong_attack_accuracy_error": e}
        for e in (0.01, 0.04)
    ]
    assert [collapse.outcome([row]) for row in sampled] == ["robust", "never_robust"]


@pytest.mark.parametrize("images", [100, 287, 1000])
def test_noise_alone_is_hardly_ever_a_collapse(images):
    """A new sample each epoch is far noisier than the monitor's fixed one."""
    rng, alarms = np.random.default_rng(images), 0
    for level in (0.1, 0.3, 0.5, 0.8):
        for _ in range(50):
            counts = rng.binomial(images, [level, (1 + level) / 2], (60, 2))
            rows = curves.rows_of(" ".join(f"{a}/{b}/{images}" for a, b in counts), out_of=images)
            alarms += collapse.outcome(rows, images, 0.1) == "collapsed"
    assert alarms <= 4  # of 200 runs


def test_a_fork_may_start_at_any_epoch():
    assert collapse.episodes(rows_of("45/57 5/77", first=12)) == [Episode(12, 13, None)]


def test_a_fork_can_lose_what_its_parent_had():
    rows = rows_of("0/95 0/95", first=13)
    rows[0]["accuracy_at_fork"] = 0.45
    assert collapse.episodes(rows) == [Episode(12, 13, None)]


def test_a_stronger_attack_is_not_a_fall_and_does_not_escape_the_stop():
    rows = rows_of("60/99 " * 8)
    rows[4:] = [row | {"strong_attack_accuracy": 0.002} for row in rows[4:]]
    assert (collapse.episodes(rows), collapse.outcome(rows)) == ([], "never_robust")
    assert Detector(rows).is_lost(3) and not Detector(rows).is_lost(4)


def test_standard_training_has_an_outcome_and_is_never_lost():
    rows = [row | {"training_attack_accuracy": None} for row in rows_of("30/60 0/60 0/60")]
    assert (collapse.episodes(rows), collapse.outcome(rows)) == ([], "never_robust")
    assert not Detector(rows).is_lost(0)


@pytest.mark.parametrize(
    ("curve", "start"),
    [
        ("", "No verdict: no epoch"),
        ("40/50", "Robust, with no collapse: at epoch 1 accuracy is 40.0% under PGD-10 and 50.0%"),
        ("88/95 45/95", "Robust, with no collapse but below a peak of 88.0% in epoch 1"),
        ("10/10/10", "Learned nothing: at epoch 1 clean accuracy is 10.0%, and chance is 10.0%."),
        ("40/50 10/10/10", "Learned nothing that lasted, despite a peak of 40.0% in epoch 1"),
        ("0/90", "Never robust: at epoch 1 accuracy is 0.0%"),
        ("45.2/57 5/77", "Collapsed in epoch 2, from a peak of 45.2% in epoch 1"),
        ("40/50 0/80 45/55", "Robust again since epoch 3, after a collapse in epoch 2"),
        ("40/50 0/80 45/55 0/80", "Collapsed in epoch 4 (2 collapses in all)"),
    ],
)
def test_verdict(curve, start):
    assert collapse.verdict(rows_of(curve)).startswith(start)


@pytest.mark.parametrize(
    ("curve", "first_lost"),
    [
        ("40/50 0/80 45/55 0/80 0/80 0/80", 6),
        ("0/8/20 0/40 1/60 0/80", 4),
        ("60/70 0/80 10/80 20/80", None),
        ("10/10/10 10/10/10 10/10/10 10/10/10", None),
    ],
)
def test_a_run_is_lost_after_its_patience_unless_it_climbs(curve, first_lost):
    rows = rows_of(curve)
    lost = (end for end in range(len(rows) + 1) if Detector(rows[:end]).is_lost(2))
    assert next(lost, None) == first_lost


def test_keeps_the_onset_and_both_sides():
    rows = rows_of("30/45 42/55 38/57 33/58 10/60 5/60 0/62")
    assert Detector(rows[:4]).epochs_to_keep() == {3, 4}
    assert Detector(rows).epochs_to_keep() == {3, 4, 5, 7}


@pytest.mark.parametrize("seed", range(3))
def test_a_flickering_run_keeps_few_epochs_and_never_wants_one_back(seed):
    rows = rows_of(" ".join(f"{p}/80" for p in np.random.default_rng(seed).integers(0, 80, 150)))
    on_disk = set()
    for epoch in range(1, len(rows) + 1):
        wanted = Detector(rows[:epoch]).epochs_to_keep()
        assert wanted <= on_disk | {epoch}
        assert len(wanted) <= 17
        on_disk = wanted
    found = collapse.episodes(rows)
    assert len(found) > 20
    assert {found[0].collapse_epoch, found[-1].collapse_epoch, found[-1].onset_epoch} <= on_disk
