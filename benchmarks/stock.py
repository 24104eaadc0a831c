"""Stock Ultralytics, allowed as many threads as we are."""

from typing import Any

import torch
from ultralytics.utils import torch_utils

from tests.support.seeded import stock_yoloe


def load_stock(checkpoint: str) -> Any:
    torch_utils.NUM_THREADS = torch.get_num_threads()  # It would leave a core idle.
    return stock_yoloe(checkpoint)
