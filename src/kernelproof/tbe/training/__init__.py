"""How the fused update joins autograd, torch's optimizers, `GradScaler` and gradient clipping."""
