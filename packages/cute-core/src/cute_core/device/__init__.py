"""The GPU's machinery, for any kernel: warp roles, pipelines, TMA and tensor cores."""
