"""The names in a row of metrics: which are built in, and which are the user's own."""

import re

from co_jax._core.evidence import ACCURACIES, STRONG, Rows

# A training step may give these.
OF_THE_STEP = ("train_loss", "train_accuracy", "perturbation_length", "pert_align")
_OF_THE_LOOP = {
    *("epoch", "step", "learning_rate", "weights_sha256", "accuracy_at_fork", "peak_memory_bytes"),
    *("training_seconds", "monitor_seconds", "measurement_seconds", "search_precision"),
    *ACCURACIES,
    *(STRONG, f"{STRONG}_error", "monitored_images", "chance", "repeated_in_float32"),
    *("deepfool_length", "deepfool_steps", "deepfool_converged", "distortion"),
    *("gradient_length", "gradient_alignment", "loss_gap", "diversity"),
    *("grip", "lowest_grip", "guard_strong_batches", "guard_cost", "guard_events"),
    *("attack_length", "attack_start_cosine", "attack_sign_cosine"),
}
_RAY = re.compile(r"(fgsm|df_inf_1)_ray_\d\.\d")


def is_reserved(name: str) -> bool:
    return name.removeprefix("averaged_") in _OF_THE_LOOP or bool(_RAY.fullmatch(name))


def own_names(rows: Rows) -> list[str]:
    """Of a method's own scalars and the user's measurements, in the order that they came."""
    names = dict.fromkeys(name for row in rows for name in row)
    return [name for name in names if name not in OF_THE_STEP and not is_reserved(name)]
