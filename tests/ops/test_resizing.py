import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dakb_mm.ops.resizing import resize_with_matmul


@given(
    sides=st.lists(st.integers(1, 40), min_size=4, max_size=4),
    mode=st.sampled_from(["bilinear", "bicubic"]),
)
def test_resize_with_matmul_matches_antialiased_interpolate(sides, mode):
    maps = torch.randn(1, 2, sides[0] + 1, sides[1] + 1)
    size = [sides[2] + 1, sides[3] + 1]
    expected = F.interpolate(maps.double(), size, mode=mode, antialias=True)
    torch.testing.assert_close(
        resize_with_matmul(maps, size, mode).double(), expected, atol=1e-5, rtol=0
    )
