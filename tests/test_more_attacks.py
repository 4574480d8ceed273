"""FAB, L2, any PGD, AutoAttack, curves, transfer and the adversarial images, by closed forms."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linprog

import co_jax
from co_jax.errors import UserError
from co_jax.evaluation import passes
from co_jax.evaluation.batching import Batching
from co_jax.evaluation.ledger import Ledger
from co_jax.evaluation.names import in_order
from co_jax.evaluation.searches import Ball
from co_jax.evaluation.searches.fab import FAB, onto_plane
from co_jax.evaluation.searches.square import two_bumps
from examples.my_search import Momentum
from tests.linear_models import CENTRE, linear_model, model_l, worst_l2_margins, worst_margins

run = functools.partial(co_jax.evaluate, progress=False)


@pytest.fixture(autouse=True)
def one_width(monkeypatch):
    """Each is compiled anew, and other tests cover the narrowing."""
    local = Batching.local
    monkeypatch.setattr(Batching, "local", lambda *a: dataclasses.replace(local(*a), widths=(24,)))


EXACT = {"linf": worst_margins, "l2": worst_l2_margins}
RADII = {"linf": 0.04, "l2": 0.25}


def case(classes=4, low=-0.1, high=1.1, seed=0):
    """A linear model and 48 images that it gets right. Some pixels are at 0 and 1 by default."""
    rng = np.random.default_rng(seed)
    images = np.float32(rng.uniform(low, high, (48, 6, 6, 1)).clip(0, 1))
    weights = rng.normal(size=(36, classes))
    bias = -0.5 * weights.sum(axis=0)
    return weights, bias, images, (images.reshape(48, -1) @ weights + bias).argmax(axis=1)


def evaluated(subject, epsilon, **options):
    weights, bias, images, labels = subject
    return run(linear_model(weights, bias), images, labels, epsilon, **options)


def assert_sound(result, subject, norm="linf"):
    """Every point is in the ball and the range, and wrong; and every broken image has one."""
    weights, bias, images, labels = subject
    points, indices = result.adversarial
    assert indices.tolist() == np.flatnonzero(~result.robust).tolist() != []
    deltas = (np.float64(points) - images[indices]).reshape(len(points), -1)
    sizes = np.linalg.norm(deltas, {"linf": np.inf, "l2": 2}[norm], axis=1)
    assert sizes.max() <= result.epsilon + (norm == "linf") * 6e-8
    assert points.dtype == np.float32 and points.min() >= 0 and points.max() <= 1
    assert (np.argmax(linear_model(weights, bias)(points), axis=1) != labels[indices]).all()


@pytest.mark.parametrize("norm", RADII)
def test_fabs_step_is_the_shortest_that_reaches_the_plane_within_the_range(norm):
    rng = np.random.default_rng(0)
    step_to = jax.jit(functools.partial(onto_plane, Ball(None, None, norm)))
    for share in (-0.9, -0.3, 0.01, 0.5, 0.9):
        point, slope = rng.uniform(-0.2, 1.2, 200).clip(0, 1), rng.standard_t(3, 200)
        rise = abs(share) * slope @ ((share * slope > 0) - point)
        step = np.asarray(step_to(point, slope, rise))
        assert slope @ step == pytest.approx(rise, rel=1e-4)
        assert (point + step).min() > -1e-6 and (point + step).max() < 1 + 1e-6
        if norm == "linf":
            sides = np.block(
                [[np.eye(200), -np.ones((200, 1))], [-np.eye(200), -np.ones((200, 1))]]
            )
            bounds = [*zip(-point, 1 - point, strict=True), (0, None)]
            least = linprog([0] * 200 + [1], sides, [0] * 400, [[*slope, 0]], [rise], bounds).fun
            assert np.abs(step).max() == pytest.approx(least, rel=1e-4)
        else:  # no step that is a little shorter rises as far
            lead = np.stack([-np.sign(rise) * slope, 0 * slope], axis=1)
            at_start, shorter = point @ lead[:, 0], 0.999 * np.linalg.norm(step)
            worst = worst_l2_margins(lead, np.zeros(2), point[None], np.array([0]), shorter)
            assert at_start - worst[0] < abs(rise)


@pytest.mark.parametrize("norm", RADII)
def test_fab_breaks_exactly_the_images_that_can_be_broken(norm):
    subject, epsilon = case(), RADII[norm]
    result = evaluated(subject, epsilon, norm=norm, attacks=["fab_t"])
    # It overshoots the boundary by 5%, so the images that are that close may go either way.
    surely, maybe = (EXACT[norm](*subject, share * epsilon) < 0 for share in (0.95, 1))
    assert 10 < surely.sum() < 38 and (surely <= ~result.robust).all()
    assert (~result.robust <= maybe).all()
    assert_sound(result, subject, norm)


@pytest.mark.parametrize(("norm", "theirs"), [("linf", "Linf"), ("l2", "L2")])
def test_fabs_points_are_those_of_pyautoattack(torch, norm, theirs):
    peer = pytest.importorskip("pyautoattack.fab_pt", reason="needs pyautoattack")
    rng = np.random.default_rng(1)
    centre, slope = np.float32([rng.uniform(-0.1, 1.1, 24).clip(0, 1), rng.normal(size=24)])
    seen, ours, search = [], [], FAB(iterations=8)

    def lead(points, array):
        delta = points.reshape(-1) - array(centre)
        return (array(slope) * delta).sum() + (delta**2).sum() - 3

    def model(points):
        seen.append(points.detach().numpy().flatten())
        return torch.stack([0 * points.sum(), lead(points, torch.tensor)])[None]

    attack = peer.FABAttack_PT(model, norm=theirs, n_iter=8, eps=1, targeted=True)
    attack.target_class = 2
    attack.attack_single_run(torch.tensor(centre)[None], torch.tensor([0]), is_targeted=True)
    ball = Ball(centre, 1.0, norm)
    state, update = search.start(None, ball), jax.jit(search.update)
    for step in range(search.steps + 1):
        ours.append(state.point)
        value, gradient = jax.jit(jax.value_and_grad(lead), static_argnums=1)(
            state.point, jnp.array
        )
        state = update(state, ball, step, value, None if step % 2 else gradient)
    np.testing.assert_allclose(ours, seen[2:], atol=2e-5)


@pytest.mark.parametrize("attack", ["fgsm", "pgd_20", "cw_30_2", "apgd_ce", "apgd_t"])
def test_each_gradient_attack_in_l2_finds_the_closed_form(attack):
    subject = case(classes=2, low=0.25, high=0.75)  # the ball is within the range
    result = evaluated(subject, 0.1, norm="l2", attacks=[attack])
    weights, bias, images, _ = subject
    logits = images.reshape(48, -1) @ weights + bias
    distances = np.abs(logits[:, 0] - logits[:, 1]) / np.linalg.norm(weights[:, 0] - weights[:, 1])
    assert result.robust.tolist() == (distances > 0.1).tolist() and 10 < result.robust.sum() < 38
    assert_sound(result, subject, "l2")


def test_square_in_l2_comes_near_the_closed_form_and_never_passes_it():
    subject = case(classes=2, low=0.25, high=0.75)
    result = evaluated(subject, 0.1, norm="l2", attacks=["square"])
    surely, maybe = (worst_l2_margins(*subject, radius) < 0 for radius in (0.07, 0.1))
    assert (
        surely.sum() > 10 and (surely <= ~result.robust).all() and (~result.robust <= maybe).all()
    )
    assert_sound(result, subject, "l2")


@pytest.mark.parametrize("side", [3, 6, 7])
def test_squares_bumps_are_those_of_pyautoattack(torch, side):
    peer = pytest.importorskip("pyautoattack.square", reason="needs pyautoattack")
    theirs = peer.SquareAttack(None, norm="L2", device="cpu").eta(side).numpy()
    places = np.arange(-1, side + 1)
    ours = jax.jit(two_bumps, static_argnums=3)(places[:, None], places[None], side, 9) / 2**0.5
    assert min(np.abs(ours - np.pad(each, 1)).max() for each in (theirs, theirs.T)) < 1e-6


def test_an_l2_radius_may_pass_1_but_not_the_whole_range():
    subject = case(classes=2, low=0.25, high=0.75)
    assert evaluated(subject, 2, norm="l2", attacks=["fgsm"]).worst_case == 0
    with pytest.raises(UserError, match=r"covers every image.*128/255"):
        evaluated(subject, [0.1, 128], norm="l2", on_progress=pytest.fail)
    with pytest.raises(UserError, match="norm=l2"):
        evaluated(subject, 2)


def test_autoattack_is_its_four_parts_whatever_else_runs(monkeypatch):
    subject, firsts, probe = case(), [], passes.probe

    def noted(classifier, points, trials, objective, *rest):
        firsts.extend(np.asarray(trials.indices).tolist() if objective == 1 else ())
        return probe(classifier, points, trials, objective, *rest)

    monkeypatch.setattr(passes, "probe", noted)
    result = evaluated(subject, 0.04, attacks=["square", "AutoAttack", "fgsm"])
    assert result.attacks == ["fgsm", "apgd_ce", "apgd_t", "fab_t", "square", "autoattack"]
    assert result.counts["autoattack"] == np.sum(worst_margins(*subject, 0.04) > 0) < 40
    assert set(firsts) == set(range(48))  # APGD-CE took those that FGSM broke, too
    assert result.square_sample is None and "; AutoAttack" in str(result)
    assert_sound(result, subject)


def test_names_are_read_as_typed_and_put_in_order():
    typed = ["cw_30", " PGD-20 ", "pgd_20_1", "pgd_100", "pgd_20_5", "fab_t", "a.py:b", "FGSM"]
    assert in_order(typed) == ("fgsm", "pgd_20", "pgd_20_5", "pgd_100", "cw_30", "a.py:b", "fab_t")
    for name, cause in {"pgd": "pgd_K", "pgd_0": "1 to 100,000", "cw_5_1001": "1,000 st"}.items():
        with pytest.raises(UserError, match=cause):
            in_order([name])


def test_pgd_takes_the_steps_and_starts_that_its_name_gives():
    work = []
    options = {"on_progress": lambda headway: work.append(headway.work_done)}
    result = evaluated(case(), 1e-5, attacks=["pgd_7_12"], **options)
    assert result.worst_case == 1 and work[-1] == 2 * 48 * (1 + 12 * 8)
    assert evaluated(case(), 0.04, attacks=["pgd_100"], pgd_step=0.025).worst_case < 1


def test_cw_needs_no_gradient_of_the_cross_entropy():
    saturated = functools.partial(model_l, scale=1e4)
    counts = run(saturated, CENTRE, [0], 0.072, attacks=["fgsm", "cw_10"]).counts
    assert (counts["fgsm"], counts["cw_10"]) == (1, 0)


def test_a_search_of_ones_own_runs_from_a_file_or_as_an_object():
    subject = case(classes=2)
    attacks = ["examples/my_search.py:search", Momentum(), Momentum(steps=1)]
    result = evaluated(subject, 0.04, attacks=attacks)
    assert result.attacks == [attacks[0], "python:Momentum", "python:Momentum3"]
    exact = np.sum(worst_margins(*subject, 0.04) > 0)
    assert [result.counts[name] for name in result.attacks] == [exact] * 3
    with pytest.raises(UserError, match="is not a search"):
        evaluated(subject, 0.04, attacks=["examples/my_idea.py:method"])


def test_a_curve_attacks_no_image_that_a_smaller_radius_broke(monkeypatch):
    subject, attacked, probe = case(classes=2), {}, passes.probe

    def noted(classifier, points, trials, objective, radius, *rest):
        moved = np.asarray(trials.indices)[np.any(points != trials.images, axis=(1, 2, 3))]
        attacked.setdefault(round(float(radius.epsilon), 3), set()).update(moved.tolist())
        return probe(classifier, points, trials, objective, radius, *rest)

    monkeypatch.setattr(passes, "probe", noted)
    curve = evaluated(subject, [0.06, "0.02", 0.04], attacks=["fgsm"])
    exact = [worst_margins(*subject, radius) > 0 for radius in (0.02, 0.04, 0.06)]
    assert curve.epsilons == [0.02, 0.04, 0.06] and curve.worst_case == [e.mean() for e in exact]
    assert attacked[0.06] - {0} == set(np.flatnonzero(exact[1])) - {0}  # idle rows show image 0
    assert curve.adversarial.indices.tolist() == np.flatnonzero(~exact[2]).tolist()
    assert [row["worst_case"] for row in curve.chart().rows] == curve.worst_case
    assert [each.cumulative for each in curve.evaluations] == [[], ["fgsm"], ["fgsm"]]
    assert f"{curve.worst_case[2]:.2%}" in str(curve)


def test_a_transfer_attack_is_the_sources_best_point_tried_once():
    weights, bias, images, labels = subject = case(classes=2)
    other = weights + np.random.default_rng(1).normal(size=weights.shape)
    result = evaluated(subject, 0.06, attacks=["transfer"], transfer_from=linear_model(other, bias))
    away = np.sign(other.T[1 - labels] - other.T[labels])
    points = np.clip(images.reshape(48, -1) + 0.06 * away, 0, 1)
    assert result.robust.tolist() == ((points @ weights + bias).argmax(axis=1) == labels).tolist()
    assert result.robust.sum() > np.sum(worst_margins(*subject, 0.06) > 0)
    assert_sound(result, subject)
    with pytest.raises(UserError, match="needs `transfer_from`"):
        evaluated(subject, 0.06, attacks=["transfer"])
    with pytest.raises(UserError, match="has 4 classes"):
        evaluated(subject, 0.06, transfer_from=linear_model(*case()[:2]))


def test_transfer_exposes_a_masked_gradient():
    def masked(images):
        return model_l(jax.lax.stop_gradient(images))

    result = run(masked, CENTRE, [0], 0.072, attacks=["pgd_5"], transfer_from=model_l)
    assert result.worst_case == 0 and "transfer_beats_white_box" in result.warnings


def test_fab_resumes_with_its_images_and_searches_in_bfloat16(accelerator_path):
    subject, ledger, saved = case(), Ledger.blank(48), []
    watch = {"ledger": ledger, "on_progress": lambda _: saved.append(ledger.to_bytes())}
    whole = evaluated(subject, 0.04, attacks=["fab_t"], **watch)
    assert whole.search_precision == "bfloat16" and "fab_t" in whole.rechecks
    assert (
        whole.robust
        == evaluated(subject, 0.04, attacks=["fab_t"], ledger=Ledger.from_bytes(saved[2])).robust
    ).all()
    assert 0 < len(Ledger.from_bytes(saved[2]).points) < len(whole.adversarial.indices)
    assert_sound(whole, subject)


def in_numpy(images):
    images[images < 0] = 0
    return np.asarray(model_l(images))


def in_a_callback(images):
    return jax.pure_callback(model_l, jax.ShapeDtypeStruct((len(images), 2), np.float32), images)


def in_a_loop(images):
    return jax.lax.while_loop(lambda z: z.max() > 100, lambda z: z / 2, model_l(images))


@pytest.mark.parametrize("model", [in_numpy, in_a_callback, in_a_loop])
def test_a_function_with_no_derivative_is_sent_to_square(model):
    with pytest.raises(UserError, match=r"cannot.* differentiate.*`attacks=square`"):
        run(model, CENTRE, [0], 0.072)
    if model is not in_a_callback:  # which calls JAX from within JAX
        assert run(model, CENTRE, [0], 0.072, attacks=["square"]).worst_case == 0


def test_a_faulty_search_is_refused_before_any_attack():
    @dataclasses.dataclass(frozen=True)
    class Flat(Momentum):
        def update(self, state, ball, step, value, gradient):
            return state._replace(point=state.point.ravel())

    with pytest.raises(UserError, match="same shapes"):
        run(model_l, CENTRE, [0], 0.1, attacks=["fgsm", Flat()], on_progress=pytest.fail)


def test_a_search_that_leaves_the_l2_ball_is_caught():
    @dataclasses.dataclass(frozen=True)
    class Signs(Momentum):
        def update(self, state, ball, step, value, gradient):
            return state._replace(point=ball.centre + ball.epsilon * jnp.sign(gradient))

    with pytest.raises(UserError, match="left the ball"):
        run(model_l, CENTRE, [0], 0.09, norm="l2", attacks=[Signs()])
