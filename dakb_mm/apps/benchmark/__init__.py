"""``dakb benchmark``: tables of time, peak memory and numerical error on one device."""

from .image_tables import measure_data_loading, measure_prediction
from .pooling_tables import (
    BenchmarkSettings,
    measure_head,
    measure_head_scaling,
    measure_matrix_power,
    measure_training_step,
)

# Maps each value of --only to the table's title and the function that yields its rows.
TABLES = {
    "power": ("The matrix power alone, forward and backward", measure_matrix_power),
    "head": ("The head alone, from feature map to loss and back, for 200 classes", measure_head),
    "growth": ("The head alone, as one size at a time is halved and doubled", measure_head_scaling),
    "step": ("A whole training step of VGG-16, with the optimiser", measure_training_step),
    "predict": ("Prediction from JPEG files, at each config's own image size", measure_prediction),
    "loading": (
        "Reading JPEG files into batches, with this device's number of workers",
        measure_data_loading,
    ),
}

__all__ = ["TABLES", "BenchmarkSettings"]
