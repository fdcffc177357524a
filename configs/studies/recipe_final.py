# The default for a custom dataset and its fast preset, against three linear probes.
rows = {
    "Probe on both": dict(config="probe_joined_own"),
    "Probe on DINOv2": dict(config="probe_dinov2_own"),
    "Probe on SigLIP": dict(config="probe_siglip_own"),
    "Default": dict(config="dakb_best_own"),
    "Fast preset": dict(config="dakb_fast_own"),
}
