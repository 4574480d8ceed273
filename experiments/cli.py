"""What all commands share: their own flags, a short --help, quiet libraries, one-line errors.

Commands import the library inside `main`, so that help and flag errors come at once.
"""

import functools
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from absl import flags

from co_jax.errors import UserError, with_addresses
from co_jax.terminal import say, spelled_by

if TYPE_CHECKING:
    from co_jax.runs.run import Run

Main = Callable[[flags.FlagValues], int | None]
INTERRUPTED = 130
ARGUMENTS = {"set": "overrides", "measurement": "measurements"}  # all others have their flag's name
ATTACKS = (
    "With commas, any of: autoattack; its parts apgd_ce, apgd_t, fab_t and square; fgsm; pgd_K and "
    "cw_K, which take K steps; pgd_K_R and cw_K_R, from R starts; your own as file.py:search."
)
# By the first of these flags that a command has, what decides its use of memory.
MEMORY_SETTINGS = {
    "batch_size": "--batch_size",
    "set": "--set=batch_size",
    "examples": "--examples",
    "resolution": "--resolution",
}


def define_run_flags(values: flags.FlagValues) -> None:
    """The flags that a command needs to open a run that has moved or uses its owner's code."""
    flags.DEFINE_string("data", None, "The data, if not where the run found it.", values)
    flags.DEFINE_string("method", None, "module:attribute, if the run used your own.", values)
    flags.DEFINE_string("model", None, "module:attribute, if the run used your own.", values)
    define_edited_code(values)


def define_optimizer(values: flags.FlagValues, text: str = "if the run used your own") -> None:
    flags.DEFINE_string("optimizer", None, f"An Optax optimiser as file.py:name, {text}.", values)


def define_edited_code(values: flags.FlagValues, *more: str, text: str = "") -> None:
    flags.DEFINE_enum(
        "edited_code",
        None,
        ["accept", *more],
        "If your own code has changed since a run began, accept goes on with it all the same, and "
        f"the results say so.{text}",
        values,
    )


def define_norm(values: flags.FlagValues, default: str = "linf") -> None:
    text = f"Such as linf or l2; {default} unless given. With another, give the radius too."
    flags.DEFINE_string("norm", None, text, values)


def define_image_size(values: flags.FlagValues) -> None:
    text = "Scales the images to squares of this side. Unless given, they keep theirs, up to 224."
    flags.DEFINE_integer("image_size", None, text, 1, flag_values=values)


def define_training_choices(values: flags.FlagValues) -> None:
    """Those that one run and a sweep share."""
    recipes = (
        "piecewise (the default), cyclic, sprint, sprint_small, averaged, svhn, tiny_imagenet, "
        "imagenet100, mnist, demo."
    )
    flags.DEFINE_string("recipe", None, recipes, values)
    flags.DEFINE_string(
        "data",
        None,
        "cifar10, cifar100, svhn, tiny_imagenet, mnist, digits, tfds:NAME, or a path, such as a "
        "folder of images.",
        values,
    )
    flags.DEFINE_string(
        "extra_data",
        None,
        "Generated images: .npz files with image and label, with commas or as a pattern. They "
        "fill 0.7 of each batch, or --set=extra_share.",
        values,
    )
    define_image_size(values)
    flags.DEFINE_string("model", None, "A built-in name, or module:attribute for your own.", values)
    define_optimizer(values, "in place of the recipe's and its schedule")
    flags.DEFINE_string(
        "weights",
        None,
        "Start from this PyTorch state dict, or from hf:OWNER/NAME. If the classes differ, the "
        "head is new.",
        values,
    )


def define_guard(values: flags.FlagValues) -> None:
    flags.DEFINE_bool(
        "guard",
        None,
        "Train so that a collapse does not last: audit the method's attack against a stronger "
        "one, and use that one when it must.",
        values,
    )


def define_measurement(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_string(
        "measurement", [], "file.py:function logs a measurement of your own. Repeatable.", values
    )


def arguments(given: flags.FlagValues, without: Sequence[str] = ()) -> dict[str, Any]:
    """The flags that have a value, as the arguments of a call."""
    values = {ARGUMENTS.get(name, name): given[name].value for name in given if name not in without}
    return {name: value for name, value in values.items() if value is not None}


def show(text: object) -> None:
    """A result, on stdout."""
    print(with_addresses(str(text)))


def open_run(given: flags.FlagValues, path: str) -> "Run":
    from co_jax.runs.run import Run

    return Run.open(path, given.method, given.model, edited_code=given.edited_code)


def define_search_precision(values: flags.FlagValues, default: str = "auto") -> None:
    flags.DEFINE_enum(
        "search_precision",
        None,
        ["auto", "float32", "bfloat16"],
        "What the attacks that measure robustness search in. auto is bfloat16 on a GPU or TPU. "
        f"Verdicts are always float32. Unless given, {default}.",
        values,
    )


def read_number(flag: str, text: str) -> float:
    from co_jax.radii import parse_number

    try:
        return parse_number(text)
    except ValueError:
        raise UserError(f"Cannot read {text!r} in --{flag}. Write it as 0.25 or 1/4.") from None


def help_text(usage: str, values: flags.FlagValues) -> str:
    lines = [usage.strip(), "", "Flags:"]
    for name in values:
        flag = values[name]
        default = "" if flag.default in (None, [], False) else f" (default: {flag.default})"
        text = flag.help.partition(";\n")[0]  # absl appends a note to repeatable flags
        lines += [f"  --{name}", flags.text_wrap(text + default, 100, indent=" " * 6)]
    return "\n".join(lines)


def parse(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    values.unparse_flags()
    try:
        _, *stray = values(["command", *arguments])
    except flags.UnrecognizedFlagError as error:
        names = ", ".join(f"--{name}" for name in values)
        raise UserError(f"Unknown flag --{error.flagname}. Choose from: {names}.") from None
    except flags.Error as error:
        raise UserError(f"{error}. See --help.") from None
    if stray:
        raise UserError(f"Unexpected argument {stray[0]!r}. Write flags as --name=value.")


class JaxBackendNotes(logging.Handler):
    """Passes on why JAX could not use a GPU or TPU, as the work then falls to the CPU."""

    def emit(self, record: logging.LogRecord) -> None:
        cause = f" ({record.exc_info[1]})" if record.exc_info else ""
        say(" ".join(f"JAX: {record.getMessage()}{cause}".split()))


def silence_libraries() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for name in ("absl", "gcsfs", "huggingface_hub", "jax", "matplotlib", "tensorboard"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    backends = logging.getLogger("jax._src.xla_bridge")
    backends.setLevel(logging.WARNING)
    backends.handlers, backends.propagate = [JaxBackendNotes()], False
    warnings.filterwarnings("ignore", module="PIL")  # of odd EXIF data, once for each file
    sys.unraisablehook = hide_abandoned_writes


def hide_abandoned_writes(unraisable: Any) -> None:
    """When one write of a checkpoint fails, each of the others prints a traceback as it ends."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def with_flags(values: flags.FlagValues, message: str) -> str:
    """The library names arguments, as in `epochs` or `overrides=['a=1']`. These become flags."""

    def flag(found: re.Match[str]) -> str:
        name, value = found[1], found[2] or ""
        value = value.removesuffix("=True")
        if name == "overrides":
            return "--set" + value.replace("['", "").replace("']", "")
        return f"--{name}{value}" if name in values else found[0]

    return re.sub(r"`(\w+)(=[^`]*)?`", flag, message)


def run(
    main: Main, values: flags.FlagValues, usage: str | None, arguments: Sequence[str] | None = None
) -> int:
    """Runs a command and returns its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if {"--help", "-h"} & set(arguments):
        print(help_text(usage or "", values))
        return 0
    silence_libraries()
    with spelled_by(functools.partial(with_flags, values)):
        return _status(main, values, arguments)


def _status(main: Main, values: flags.FlagValues, arguments: Sequence[str]) -> int:
    try:
        parse(values, arguments)
        return main(values) or 0
    except UserError as error:
        say(f"error: {error}")
    except OSError as error:
        say(f"error: {error}. Mend that, then run the same command again.")
    except KeyboardInterrupt as error:
        cure = "To resume, run the same command again; what was saved is not repeated."
        say(f"{str(error) or 'Interrupted.'} {cure}")
        return INTERRUPTED
    except MemoryError as error:
        say(f"error: This machine ran out of memory. {error} Free some, or use less data.")
    except RuntimeError as error:
        if not re.search("RESOURCE_EXHAUSTED|out of memory", str(error)):  # JAX's, and PyTorch's
            raise
        setting = next((flag for name, flag in MEMORY_SETTINGS.items() if name in values), None)
        cure = f"Lower {setting}" if setting else "Free some of it"
        say(f"error: The device ran out of memory. {cure}.")
    return 1
