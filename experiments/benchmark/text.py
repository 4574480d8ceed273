"""Results as lines for a terminal."""

from collections.abc import Sequence
from typing import Any

from experiments.benchmark.commands import STATES

LEGEND = """\
ratio: that side's median over ours, so above 1 we are faster. spread: (slowest - fastest) / median.
compile: the first call less the median, with empty caches; later rows reuse torch.compile's.
memory: the peak, of the whole process on a CPU and of the device's arrays elsewhere.
of matmul: our rate over the matrix products', counting convolutions as direct ones. The CPU's
Winograd forms do less arithmetic than that, so it can pass 100%."""

JOB_LEGEND = """\
Whole jobs are timed from the command to its exit. cold: with empty compilation caches. warm: the
same again in a new folder, with the caches that the cold run left. ±: (slowest - fastest) / median.
ratio: that side's median over the first's, so above 1 the first is faster. memory: the process's
peak on the host, cold / warm. Accuracies are those of the last epoch that ran."""

SCALED_NOTE = (
    "SCALED times are estimates for {} epochs (or Wong et al.'s own): the time that was measured, "
    "plus the batches and monitors that were left, at their measured pace. Later checkpoints are "
    "not counted, nor is the monitor of a side that ended no epoch."
)

ACCURACIES = {
    "train_accuracy": "train",
    "clean_accuracy": "clean",
    "fgsm_accuracy": "FGSM",
    "training_attack_accuracy": "own attack",
    "pgd_accuracy": "PGD-10",
    "pgd_50_10_accuracy": "PGD-50-10",
}

PARTS = {
    "training": "training steps",
    "monitor": "monitor",
    "measurement": "measurements",
    "bookkeeping": "the rest: copying and queueing checkpoints and logs",
    "data": "data, timed alone (within the steps)",
    "writing": "writing checkpoints and logs, timed alone (in the background)",
    "overhead": "data, logging and checkpoints: the last three together",
}


def machine_line(machine: dict[str, Any]) -> str:
    count = f"{machine['cores']} cores" if machine["platform"] == "cpu" else machine["devices"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    rates = ", ".join(
        f"{rate / 1e9:,.0f} GFLOP/s in {dtype}"
        for dtype, rate in machine["matrix_product_rates"].items()
    )
    return f"{machine['device']} ({count}); {versions}\nMatrix products: {rates}"


def describe(result: dict[str, Any]) -> str:
    writers = {"overheads": _overheads, "scaling": _scaling, "tools": _tools}
    writers |= {"methods": _methods, "streaming": _streaming, "extra_data": _extra_data}
    write = writers.get(result["work"], _whole_job if "size" in result else _comparison)
    return "\n".join(write(result))


def _whole_job(result: dict[str, Any]) -> list[str]:
    ran = [side for side in result["sides"] if "error" not in side]
    names = [name for name in ACCURACIES if any(name in side["result"] for side in ran)]
    states = _states(ran[0])
    columns = [cell for state in states for cell in (state, "ratio")]
    rows = [["", *columns, "memory", *(ACCURACIES[name] for name in names)]]
    for side in ran:
        found = side["result"]
        accuracies = [f"{found[name]:.1%}" if name in found else "" for name in names]
        times = [write(side[state]) for state in states for write in (_median, _ratio)]
        rows.append([side["name"], *times, _peaks(side), *accuracies])
    notes = [_failure(side["name"], side) for side in result["sides"] if "error" in side]
    if any("scaled_from_seconds" in side[state] for side in ran for state in states):
        notes.append(SCALED_NOTE.format(result["whole_epochs"]))
    heading = f"{result['title']}: {_trained(result)}; rounds: {result['rounds']}"
    return [heading, *_table(rows), *(f"  {note}" for note in [*result["notes"], *notes])]


def _states(side: dict[str, Any]) -> list[str]:
    return [state for state in STATES if state in side]


def _tools(result: dict[str, Any]) -> list[str]:
    lines = [f"{result['title']}; rounds: {result['rounds']}"]
    for run in result["runs"]:
        states = _states(run["commands"][0])
        rows = [
            [each["name"], *(_median(each[state]) for state in states), _peaks(each)]
            for each in run["commands"]
        ]
        lines += [f"  {_trained(run)}", *_table([["", *states, "memory"], *rows])]
    return [*lines, *(f"  {note}" for note in result["notes"])]


def _trained(about: dict[str, Any]) -> str:
    size = "{epochs} × {train_examples:,} images at batch {batch_size}, {validation:,} held out"
    return f"{about['model']} on {about['data']}; " + size.format(**about["size"])


def _median(figures: dict[str, Any]) -> str:
    spread = f" ± {figures['spread']:.0%}" if len(figures["seconds"]) > 1 else ""
    timed = figures.get("scaled_from_seconds")
    scaled = "" if timed is None else f" SCALED from {_time(timed)}"
    return _time(figures["median_seconds"]) + spread + scaled


def _ratio(figures: dict[str, Any]) -> str:
    return f"{figures['ratio']:.2f}" if "ratio" in figures else ""


def _peaks(side: dict[str, Any]) -> str:
    peaks = (f"{side[state]['peak_bytes'] / 2**20:,.0f}" for state in _states(side))
    return f"{' / '.join(peaks)} MiB"


def _failure(name: str, side: dict[str, Any]) -> str:
    return f"{name} could not run: {side['error']}"


def _comparison(result: dict[str, Any]) -> list[str]:
    is_step = "batch_size" in result
    size = f"batch {result['batch_size']}" if is_step else f"{result['examples']} correct images"
    size += f", ε = {result['epsilon']:g}" if "epsilon" in result else ""
    rounds = len(result["sides"][0]["seconds"])
    title = f"{result['title']}: {result['model']} on {result['data']}, {size}"
    rows = [["", "median", "spread", "ratio", "compile", "memory", "of matmul", ""]]
    notes = [result["note"]] if "note" in result else []
    for side in result["sides"]:
        name = side["name"] + (", deterministic" if side["deterministic"] else "")
        if "error" in side:
            notes.append(_failure(name, side))
            continue
        found, share = side["result"], side.get("matrix_product_share")
        outcome = f"mean length {found['mean_length']:.4f}" if "mean_length" in found else ""
        if "robust" in found:
            outcome = f"{found['robust']} robust ({found['robust'] / result['examples']:.0%})"
        rows.append(
            [
                name,
                _time(side["median_seconds"]),
                f"{side['spread']:.0%}" if rounds > 1 else "",
                _ratio(side),
                f"{side['compile_seconds']:.1f} s",
                _size(side["peak_bytes"]),
                "" if share is None else f"{share:.0%}",
                outcome,
            ]
        )
    heading = f"{title}, {result['precision']}; rounds: {rounds}"
    return [heading, *_table(rows), *(f"  {note}" for note in notes)]


def _overheads(result: dict[str, Any]) -> list[str]:
    rows = [
        [label, _time(result["seconds"][part]), f"{result['shares'][part]:.1%}"]
        for part, label in PARTS.items()
    ]
    epoch = f"{result['images']:,} images, {_time(result['epoch_seconds'])}"
    return [f"An epoch ({epoch}; mean of {result['epochs_timed']}): {_run(result)}", *_table(rows)]


def _scaling(result: dict[str, Any]) -> list[str]:
    rows = [["", "per image", "rest of an epoch", "host memory", "device memory"]]
    rows += [
        [
            f"{run['epochs']} epochs of {run['images']:,} images",
            f"{run['seconds_per_image'] * 1e6:,.1f} µs",
            _time(run["other_seconds_per_epoch"]),
            _size(run["host_bytes_beyond_data"]),
            _size(run["device_bytes_beyond_data"]),
        ]
        for run in result["runs"]
    ]
    return [f"Scaling, with peak memory beyond the data: {_run(result)}", *_table(rows)]


def _methods(result: dict[str, Any]) -> list[str]:
    rows = [["", "step", "times FGSM's", "passes", "over what its passes predict"]]
    rows += [
        [
            name,
            _time(x["seconds"]),
            f"{x['times_fgsm']:.2f}",
            f"{x['passes']:g}",
            f"{x['excess']:.2f}",
        ]
        for name, x in result["costs"].items()
    ]
    return [f"Each method's step: {_run(result)}", *_table(rows)]


def _streaming(result: dict[str, Any]) -> list[str]:
    rows = [[name, f"{rate:,.0f} images/s"] for name, rate in result["images_per_second"].items()]
    peaks = result["peak_bytes_by_images"].items()
    rows += [
        [f"our peak memory less the decoders', for {images:,} images", _size(peak)]
        for images, peak in peaks
    ]
    heading = "Resized crops of 500×375 JPEGs: batch {batch_size}, {workers} workers"
    return [heading.format(**result), *_table(rows)]


def _extra_data(result: dict[str, Any]) -> list[str]:
    rows = [["the file is", "step without", "with", "ratio", "its range", "in CPU time"]]
    rows += [
        [
            place,
            *(_time(x[name]) for name in ("seconds_without", "seconds")),
            _ratio(x),
            f"{min(x['ratios']):.2f} to {max(x['ratios']):.2f}",
            f"{x['cpu_ratio']:.2f}",
        ]
        for place, x in result["places"].items()
    ]
    notes = [f"  Reading a batch's extra images alone takes {_time(result['reading_seconds'])}."]
    if capped := result.get("capped"):
        notes.append(
            f"  Under a cap of {_size(capped['cap_bytes'])}, in which the file "
            f"{'fits' if capped['file_fits'] else 'does not fit'}, sprint_small's step on the CPU "
            f"peaks at {_size(capped['peak_bytes'])}."
        )
    title = f"{result['images']:,} extra images ({_size(result['file_bytes'])}): {_run(result)}"
    return [title, *_table(rows), *notes]


def _run(result: dict[str, Any]) -> str:
    return "{recipe} recipe, {model} on {data}, batch {batch_size}".format(**result)


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def _size(count: int | None) -> str:
    return "-" if count is None else f"{count / 2**20:,.0f} MiB"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in rows
    ]
