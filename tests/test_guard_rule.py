"""The guard's decisions on scripted audits, and the audit's figure against closed forms."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from co_jax import attacks
from co_jax.guard.audit import audit
from co_jax.guard.rule import Action, Alarm, Finding, Guard, Memory, decide, radius_share
from co_jax.types import Batch

SOUND = Finding(0.8, 0.95, 0.8, 0.15, False)
SLIPPING = SOUND._replace(grip=0.5)
COLLAPSED = SOUND._replace(grip=0.1, robust_accuracy=0.0)
DEAD = Finding(math.nan, 0.15, 0.15, 0.15, True)


def follow(findings, guard=None, images=100):
    """Each audit's step and action, and the last memory, in a run of 10,000 batches."""
    memory, seen = Memory(), []
    for found in findings:
        step = memory.next_audit
        memory, action = decide(guard or Guard(), memory, found, step, 10_000, images)
        seen.append((step, action))
    return seen, memory


def actions(findings, **options):
    return [action for _, action in follow(findings, **options)[0]]


def test_it_stays_in_only_until_an_audit_passes():
    assert follow([SOUND, SLIPPING, SLIPPING, SOUND, SOUND])[0] == [
        (0, Action.AUDITED),
        (25, Action.STEPPED_IN),
        (30, Action.AUDITED),
        (35, Action.STEPPED_OUT),
        (60, Action.AUDITED),
    ]


def test_lost_robustness_sends_it_back_to_the_last_sound_audit_with_a_tighter_rule():
    lost, guard = [SOUND, SOUND, SLIPPING, *[COLLAPSED] * 4], Guard(ramp=0)
    seen, memory = follow([*lost, SOUND._replace(grip=0.65), SOUND, SOUND], guard)
    assert seen[6:] == [
        (70, Action.WENT_BACK),
        (71, Action.STEPPED_IN),  # 0.65 passed before; the threshold is now 0.7
        (76, Action.STEPPED_OUT),
        (88, Action.AUDITED),
    ]
    assert follow(lost, guard)[1].sound_step == 26 and memory.sound_step == 89


def test_a_loss_that_strong_steps_mend_in_time_costs_no_try():
    assert Action.WENT_BACK not in actions([SOUND, *([*[COLLAPSED] * 3, SOUND] * 5)])


def test_it_gives_up_after_its_tries():
    found = actions([SOUND, *[COLLAPSED] * 16])
    assert found.count(Action.WENT_BACK) == 3 and found[-1] == Action.GAVE_UP
    assert Action.GAVE_UP not in actions([SOUND, *[COLLAPSED] * 16], guard=Guard(patience=None))


def test_a_dead_network_gets_no_strong_steps_but_a_new_ramp():
    seen, memory = follow([*[SOUND] * 101, *[DEAD] * 4])
    assert [action for _, action in seen[-4:]] == [*[Action.AUDITED] * 3, Action.WENT_BACK]
    shares = [radius_share(Guard(), memory, step, 10_000) for step in (2601, 3600, 4600, 9999)]
    assert shares == [1 / 2000, 0.5, 1, 1]
    late = follow([*[SOUND] * 381, *[DEAD] * 4])[1]
    assert (late.ramp_from, late.ramp_until) == (9601, 9801)


def test_accuracy_that_sinks_with_the_ramp_during_a_long_intervention_is_no_loss():
    guard, memory, found = Guard(), Memory(), []
    while (step := memory.next_audit) < 10_000:
        share = radius_share(guard, memory, step, 10_000)
        seen = SOUND._replace(grip=0.8 if share < 0.3 else 0.5, robust_accuracy=0.6 - 0.4 * share)
        memory, action = decide(guard, memory, seen, step, 10_000, 128)
        found.append(action)
    assert Action.WENT_BACK not in found and memory.sound_step > 9800


def test_a_fork_that_is_slipping_from_its_first_audit_has_a_state_to_go_back_to():
    memory, _ = decide(Guard(), Memory(), SLIPPING, 5000, 10_000, 100)
    assert (memory.sound_step, memory.has_learned, memory.is_in) == (5001, True, True)


def test_a_slow_start_is_no_loss():
    untrained = Finding(0.9, 0.12, 0.1, 0.15, False)
    assert set(actions([untrained, *[DEAD] * 20, untrained._replace(robust_accuracy=0.0)] * 3)) == {
        Action.AUDITED
    }


def test_the_radius_grows_over_the_first_fifth():
    shares = [radius_share(Guard(), Memory(), step, 100) for step in (0, 9, 19, 99)]
    assert shares == [0.05, 0.5, 1, 1] and radius_share(Guard(ramp=0), Memory(), 0, 100) == 1


@pytest.mark.parametrize(("accuracy", "images"), [(0.2, 32), (0.2, 128), (0.5, 32), (0.9, 100)])
def test_noise_alone_never_uses_up_the_tries_of_a_long_run(accuracy, images):
    drawn = np.random.default_rng(0).binomial(images, accuracy, 3000) / images
    findings = [SOUND._replace(robust_accuracy=each) for each in drawn]
    assert actions(findings, images=images).count(Action.WENT_BACK) <= (images < 100)


def test_the_alarm_sounds_once_for_each_fall():
    alarm, grips = Alarm(), [0.7, 0.45, 0.7, 0.5, 0.5, 0.3, 0.65, 0.5, 0.8, 0.8, 0.2]
    assert [index for index, grip in enumerate(grips) if alarm.is_raised_by(grip)] == [4, 10]


def audited(attack, log_odds, strongest, epsilon=0.2):
    """On images of class 0 at 0.5, whose log-odds are `log_odds` of the perturbation."""
    batch = Batch(jnp.full((8, 4, 4, 1), 0.5), jnp.zeros(8, int), jnp.arange(8))

    def classifier(images):
        values = log_odds((images - 0.5).reshape(len(images), -1))
        return jnp.stack([jnp.zeros_like(values), values], axis=1)

    strong = classifier(batch.images + strongest)
    return jax.jit(lambda: audit(jax.random.key(0), attack, classifier, batch, epsilon, strong))()


@pytest.mark.parametrize(
    "attack", [attacks.FGSM, attacks.RS_FGSM, attacks.N_FGSM, attacks.SignStep(step=0.3)], ids=repr
)
def test_on_a_linear_model_every_attack_has_a_grip_of_1(attack):
    slopes = jnp.linspace(-1, 2, 16)
    found = audited(
        attack, lambda delta: delta @ slopes - 1, 0.2 * jnp.sign(slopes).reshape(4, 4, 1)
    )
    assert found.grip == pytest.approx(1, abs=1e-5)
    assert (found.clean_accuracy, found.robust_accuracy, found.gives_one_answer) == (1, 0, False)


def test_deepfools_grip_is_over_the_images_that_it_attacks():
    def log_odds(delta):
        return delta.sum(axis=1) + jnp.array([-1.0, -9, -2, 1, 2, 3, 1, 2])

    assert audited(attacks.DF_INF_1, log_odds, 0.2).grip == pytest.approx(1, abs=1e-5)


def test_a_step_past_the_top_of_a_parabola_has_the_grip_of_its_height():
    # t - 4t² is 0.04 at FGSM's t = 0.2, and 0.0625 at its top.
    found = audited(attacks.FGSM, lambda t: t[:, 0] - 4 * t[:, 0] ** 2, 0.125)
    assert found.grip == pytest.approx(0.64, abs=1e-4)


def test_a_network_that_nothing_moves_has_no_grip():
    assert np.isnan(audited(attacks.FGSM, lambda t: 0 * t[:, 0], 0.2).grip)
