"""What is being traced for. `with active_mesh(mesh)` sets one, and `active_mesh.value` reads it.

Unlike globals, these are part of jit's cache key, so a change traces again.
"""

import jax

active_mesh = jax.make_user_context(None)
active_platform = jax.make_user_context("cpu")
"""`cpu`, `gpu` or `tpu`. The mesh's own devices may only be standing in for those."""
active_kernel = jax.make_user_context("xla")
"""The attention kernel."""
