import torch

from dakb_mm.models import KernelBilinearHead
from dakb_mm.models.utils.channel_reduction import compute_principal_projection


def test_projection_spans_the_principal_subspace():
    energy = torch.tensor([9.0, 0.1, 5, 0.2, 7, 0.3])
    projection = compute_principal_projection(energy.diag(), 3)
    torch.testing.assert_close(projection @ projection.mT, torch.eye(3, dtype=torch.float64))
    torch.testing.assert_close(projection.mT @ projection, (energy > 1).double().diag())


def test_reduction_fits_the_first_training_batch_unless_loaded():
    basis = torch.linalg.qr(torch.randn(40, 4)).Q
    maps = (torch.einsum("cr,brhw->bchw", basis, torch.randn(3, 4, 3, 3)),)
    unfitted, loaded = (KernelBilinearHead(2, 40, reduced_channels=4) for _ in range(2))
    loaded.load_state_dict(unfitted.state_dict())
    initial_weight = unfitted.reduction.weight.clone()
    with torch.no_grad():
        unfitted(maps)
    assert torch.equal(unfitted.reduction.weight, initial_weight)
    for head in (unfitted, loaded):
        head(maps).sum().backward()
    torch.testing.assert_close(unfitted.map_to_pool(maps).norm(), maps[0].norm())
    assert torch.equal(loaded.reduction.weight, initial_weight)
    fitted = unfitted.reduction.weight.clone()
    unfitted((torch.rand_like(maps[0]),))
    assert torch.equal(unfitted.reduction.weight, fitted)
