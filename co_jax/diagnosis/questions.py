"""The five questions. Each gives its tables, and a sentence for what noise cannot explain."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import scipy.fft

from co_jax.diagnosis.layers import Layer, find_layers, restored, weights_of, without_channels
from co_jax.diagnosis.probes import STEPS, Probe, Response, Verdicts
from co_jax.diagnosis.record import Finding, Table, encode_picture
from co_jax.metrics import CLEAR, largest_share
from co_jax.network import TrainedClassifier

FALSE_ALARM = NormalDist().cdf(-CLEAR)  # of each kind of sentence, over all that it might name
GROWTH = 1.5  # the least that is worth a sentence, since any two checkpoints differ a little
PATTERN = 0.02  # of the gradient's energy: the least at one frequency that is worth a sentence
KEPT = 0.75  # of the clean accuracy above chance, by an edit that is said to restore robustness
REMOVED = (1, 2, 4, 8)  # channels
LOW_PASSES = (0.75, 0.5, 0.25)
PICTURES = 8
TIMES = ("before", "after")


def is_clearly_above(first: np.ndarray, second: np.ndarray, comparisons: int = 1) -> bool:
    """Image by image, with Bonferroni's bound. For right and wrong it is McNemar's test."""
    differences = np.subtract(first, second, dtype=float)
    # The standard error if there is no difference, which a few equal values cannot make zero.
    error = np.linalg.norm(differences)
    return bool(differences.sum() > -NormalDist().inv_cdf(FALSE_ALARM / comparisons) * error)


def _has_grown(before: np.ndarray, after: np.ndarray, comparisons: int) -> bool:
    return is_clearly_above(after, before, comparisons) and bool(
        after.sum() >= GROWTH * before.sum()
    )


def _shares(values: np.ndarray) -> np.ndarray:
    values = values.reshape(len(values), -1).astype(float)
    return values / np.maximum(values.sum(axis=1, keepdims=True), 1e-300)


def _change(before: np.ndarray, after: np.ndarray) -> str:
    error = np.subtract(after, before, dtype=float).std() / math.sqrt(len(after))
    return f"from {before.mean():.1%} to {after.mean():.1%} (± {max(100 * error, 0.1):.1f} points)"


def _means(name: str, pair: Sequence[np.ndarray]) -> dict[str, float]:
    return {f"{name}_{time}": each.mean() for time, each in zip(TIMES, pair, strict=True)}


def _accuracies(verdicts: Verdicts) -> dict[str, float]:
    clean, robust = verdicts
    error = robust.std() / math.sqrt(len(robust))
    return {"clean": clean.mean(), "robust": robust.mean(), "robust_error": error}


@dataclasses.dataclass
class Comparison:
    """Of a model before and after. Asking a question fills its `tables`."""

    probe: Probe
    models: Sequence[TrainedClassifier]
    class_names: Sequence[str]
    tables: dict[str, Table] = dataclasses.field(default_factory=dict)
    suspect: Layer | None = None  # the one whose earlier weights help most

    def ask(self, note: Callable[[str], None] = lambda _: None) -> tuple[str, list[Finding]]:
        """A sentence on the fall, and the findings. Without a fall there is nothing to explain."""
        questions = {
            "Which layers?": self.which_layers,
            "Which channels?": self.which_channels,
            "Which examples and classes?": self.which_examples,
            "Which frequencies?": self.which_frequencies,
            "Has the perturbation become the label?": self.is_it_the_label,
        }
        findings = []
        for title, question in questions.items():
            note(title)
            findings += [Finding(kind=k, subject=s, sentence=text) for k, s, text in question()]
        attacked = [right for right, _ in self.attacked]
        self.tables["accuracy"] = [
            {"checkpoint": time, **_accuracies(verdicts), "training_attack": right.mean()}
            for time, verdicts, right in zip(TIMES, self.verdicts, attacked, strict=True)
        ]
        before, after = (each.robust for each in self.verdicts)
        went = f"accuracy under PGD-{STEPS} went {_change(before, after)}"
        if not is_clearly_above(before, after):
            return f"{went}. That is no clear fall, so no cause is named.", []
        went += f", and under the training attack {_change(*attacked)}."
        return went + " No single cause stands out from the noise." * (not findings), findings

    @functools.cached_property
    def layers(self) -> list[Layer]:
        return find_layers(self.models[1], self.probe.images[: self.probe.width])

    @functools.cached_property
    def verdicts(self) -> list[Verdicts]:
        return [self.probe.verdicts(model) for model in self.models]

    @functools.cached_property
    def responses(self) -> list[Response]:
        outputs = tuple(layer.output for layer in self.layers if layer.output)
        return [self.probe.response(model, outputs) for model in self.models]

    @functools.cached_property
    def attacked(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [
            self.probe.judge(model, self.probe.images + response.delta)
            for model, response in zip(self.models, self.responses, strict=True)
        ]

    def helps(self, edited: Verdicts, comparisons: int) -> bool:
        """A model that gives one answer is robust too, so the edit must keep it accurate."""
        chance = largest_share(self.probe.labels)
        learned = min(each.clean.mean() for each in self.verdicts) - chance
        is_accurate = bool(edited.clean.mean() - chance >= KEPT * learned > 0)
        return is_accurate and is_clearly_above(edited.robust, self.verdicts[1].robust, comparisons)

    def effect(self, edited: Verdicts) -> str:
        change = _change(self.verdicts[1].robust, edited.robust)
        return f"takes robust accuracy {change}, at a clean accuracy of {edited.clean.mean():.1%}"

    def which_layers(self) -> Iterator[tuple[str, Any, str]]:
        before, after = self.models
        count, rows = len(self.layers), self.tables.setdefault("layers", [])
        amplifying, helpful = [], []
        for layer in self.layers:
            edited = self.probe.verdicts(restored(after, layer, before))
            row = {"layer": layer.name, **_accuracies(edited)}
            helpful += [(layer, edited)] * self.helps(edited, count)
            if layer.output:
                totals = [each.energies[layer.output].sum(axis=2) for each in self.responses]
                attack, noise = (
                    [np.sqrt(each[:, k] / np.maximum(each[:, 0], 1e-30)) for each in totals]
                    for k in (1, 2)
                )
                row |= _means("attack", attack) | _means("noise", noise)
                amplifying += [row] * _has_grown(attack[0], attack[1], count)
            rows.append(row)
        for row in amplifying[:1]:
            sentence = (
                "The first layer that amplifies the attack much more is {layer}: its output moves "
                "by {attack_after:.0%} of its length, up from {attack_before:.0%}. Noise of that "
                "size moves it by {noise_after:.0%}, and did by {noise_before:.0%}."
            )
            yield "amplifying_layer", row["layer"], sentence.format(**row)
        if helpful:
            self.suspect, edited = max(helpful, key=lambda each: each[1].robust.mean())
            name = self.suspect.name
            rivals = [
                layer.name
                for layer, other in helpful
                if layer.name != name and not is_clearly_above(edited.robust, other.robust)
            ]
            sentence = f"Putting back the earlier weights of {name} alone {self.effect(edited)}."
            sentence += f" Within noise, {' or '.join(rivals)} does as much." * bool(rivals)
            yield "restored_layer", name, sentence

    def which_channels(self) -> Iterator[tuple[str, Any, str]]:
        """Of the first layer and the suspect. The last layer's channels are only the classes."""
        able = [layer for layer in self.layers[:-1] if layer.kernel]
        chosen = [layer for layer in able if layer in (able[0], self.suspect)]
        self.tables |= {"channels": [], "removed_channels": []}
        for layer in chosen:
            before, after = (_shares(r.energies[str(layer.output)][:, 1]) for r in self.responses)
            ranked = np.argsort(-after.mean(axis=0)).tolist()
            pictures = self.filters(layer, ranked[:PICTURES]) if layer is self.layers[0] else {}
            self.tables["channels"] += [
                {"layer": layer.name, "channel": c, **_means("share", (before[:, c], after[:, c]))}
                | ({"picture": pictures[c]} if c in pictures else {})
                for c in ranked
            ]
            top = ranked[0]
            if _has_grown(before[:, top], after[:, top], len(chosen) * len(ranked)):
                sentence = (
                    f"Of the {len(ranked)} channels of {layer.name}, number {top} responds most to "
                    f"the attack. Its share went {_change(before[:, top], after[:, top])}."
                )
                yield "dominant_channel", [layer.name, top], sentence
            yield from self.remove_channels(layer, ranked, len(chosen) * len(REMOVED))

    def remove_channels(
        self, layer: Layer, ranked: list[int], comparisons: int
    ) -> Iterator[tuple[str, Any, str]]:
        counts = [count for count in REMOVED if 2 * count <= len(ranked)]
        others = np.random.RandomState(0).permutation(ranked[max(counts, default=0) :]).tolist()
        helpful = []
        for count in counts:
            top, control = (
                self.probe.verdicts(without_channels(self.models[1], layer, order[:count]))
                for order in (ranked, others)
            )
            self.tables["removed_channels"] += [
                {"layer": layer.name, "removed": count, "which": which, **_accuracies(edited)}
                for which, edited in (("most responsive", top), ("others", control))
            ]
            beats_control = is_clearly_above(top.robust, control.robust, comparisons)
            helpful += [(count, top, control)] * (beats_control and self.helps(top, comparisons))
        for count, top, control in helpful[:1]:
            named = f"channel{'s' * (count > 1)} {', '.join(map(str, ranked[:count]))}"
            sentence = (
                f"Removing {named} of {layer.name} {self.effect(top)}. Removing as many others "
                f"leaves {control.robust.mean():.1%} robust."
            )
            yield "removed_channels", [layer.name, *ranked[:count]], sentence

    def filters(self, layer: Layer, channels: list[int]) -> dict[int, str]:
        """As pictures on one scale, if they are convolutions or span the image."""
        assert layer.kernel
        kernel = np.asarray(weights_of(self.models[1])[layer.kernel], np.float32)[..., channels]
        if kernel.size == self.probe.images[0].size * len(channels):
            kernel = kernel.reshape(*self.probe.images.shape[1:], -1)
        scaled = 0.5 + kernel / max(2 * np.abs(kernel).max(), 1e-30)
        shown = enumerate(channels) if kernel.ndim == 4 else ()
        return {channel: encode_picture(scaled[..., place]) for place, channel in shown}

    def which_examples(self) -> Iterator[tuple[str, Any, str]]:
        from scipy.stats import hypergeom  # it takes half a second to import

        probe, (before, after) = self.probe, (each.robust for each in self.verdicts)
        classes, lost = np.unique(probe.labels), before & ~after
        falls = [
            probe.judge(model, probe.images)[1] - attacked[1]
            for model, attacked in zip(self.models, self.attacked, strict=True)
        ]
        was, now = (fall > 1e-4 for fall in falls)  # beyond rounding
        self.tables["classes"] = []
        for label in classes:
            own, name = probe.labels == label, self.class_names[label]
            row = {"class": name, "images": own.sum()}
            row |= _means("robust", (before[own], after[own]))
            self.tables["classes"].append(row | _means("abnormal", (was[own], now[own])))
            # Fisher's exact test: the chance that it had so many of the losses by luck.
            counts = lost[own].sum() - 1, before.sum(), lost.sum(), before[own].sum()
            if hypergeom.sf(*counts) < FALSE_ALARM / len(classes):
                sentence = (
                    f"Class {name} fell more than the rest: it lost {lost[own].sum()} of its "
                    f"{before[own].sum()} robust images, and they {lost[~own].sum()} of "
                    f"{before[~own].sum()}."
                )
                yield "class", name, sentence

        self.tables["abnormal"] = [
            {"position": probe.batch.indices[i], "class": self.class_names[probe.labels[i]]}
            | {"log_odds_fall": falls[1][i], "was_abnormal": was[i]}
            | ({"picture": encode_picture(probe.images[i])} if rank < PICTURES else {})
            for rank, i in enumerate(np.argsort(-falls[1])[: now.sum()])
        ]
        if is_clearly_above(now, was):
            sentence = "The share of abnormal examples, whose loss the training attack lowers, went"
            yield "abnormal_examples", None, f"{sentence} {_change(was, now)}."

    def which_frequencies(self) -> Iterator[tuple[str, Any, str]]:
        def spectrum(model: TrainedClassifier) -> np.ndarray:
            gradients = self.probe.gradients(model).astype(float)
            return _shares(np.sum(scipy.fft.dctn(gradients, axes=(1, 2), norm="ortho") ** 2, -1))

        (before, after), sides = map(spectrum, self.models), self.probe.images.shape[1:3]
        down, across = np.indices(sides).reshape(2, -1)
        self.tables["spectrum"] = [
            {"vertical": v, "horizontal": h, **_means("share", pair)}
            for v, h, *pair in zip(down, across, before.T, after.T, strict=True)
        ]
        top = np.argmax(after.mean(axis=0) - before.mean(axis=0))
        if after[:, top].mean() >= PATTERN and _has_grown(before[:, top], after[:, top], len(down)):
            sentence = (
                f"The input gradient gained most at the cosine of {down[top]} half-waves down and "
                f"{across[top]} across. Its share went {_change(before[:, top], after[:, top])}."
            )
            yield "frequency", [int(down[top]), int(across[top])], sentence
        is_high = (2 * down >= sides[0]) | (2 * across >= sides[1])
        was, now = (each[:, is_high].sum(axis=1) for each in (before, after))
        if _has_grown(was, now, 1):
            sentence = "The input gradient's share in the upper half of either side's frequencies"
            yield "high_frequencies", None, f"{sentence} went {_change(was, now)}."

        behind = {share: self.probe.verdicts(self.models[1], share) for share in LOW_PASSES}
        self.tables["low_pass"] = [
            {"kept": share, **_accuracies(each)}
            for share, each in ({1.0: self.verdicts[1]} | behind).items()
        ]
        if helpful := [share for share in behind if self.helps(behind[share], len(behind))]:
            share = max(helpful, key=lambda share: behind[share].robust.mean())
            sentence = f"A filter that keeps the lowest {share:.0%} of each side's frequencies"
            yield "low_pass", share, f"{sentence} {self.effect(behind[share])}."

    def is_it_the_label(self) -> Iterator[tuple[str, Any, str]]:
        """Each image's perturbation goes on a picture that says nothing of its class."""
        probe, draw = self.probe, np.random.RandomState(0)
        donors = [
            np.argmax(draw.rand(len(probe.labels)) + (probe.labels != y)) for y in probe.labels
        ]
        carriers = {
            "an image of another class": probe.images[donors],
            "a grey image": np.full_like(probe.images, 0.5),
        }
        self.tables["label"], told = [], []
        for name, images in carriers.items():
            alone = probe.judge(self.models[1], images)[0]
            was, now = (
                probe.judge(model, np.clip(images + response.delta, 0, 1))[0]
                for model, response in zip(self.models, self.responses, strict=True)
            )
            row = {"carrier": name, **_means("named", (was, now)), "named_alone": alone.mean()}
            self.tables["label"].append(row)
            told += [row] * all(is_clearly_above(now, each, len(carriers)) for each in (was, alone))
        for row in told[:1]:
            sentence = (
                "The perturbation carries the label. Added to {carrier}, it makes the model name "
                "its own image's class {named_after:.1%} of the time, against {named_before:.1%} "
                "before and {named_alone:.1%} without it."
            )
            yield "label", row["carrier"], sentence.format(**row)
