"""What is being traced for. `with active_mesh(mesh)` sets one, and `active_mesh.value` reads it.

Unlike globals, these are part of jit's cache key, so a change traces again.
"""

import jax

active_mesh = jax.make_user_context(None)
active_platform = jax.make_user_context("cpu")
"""`cpu`, `gpu` or `tpu`. The mesh's own devices may only be standing in for those."""
active_kernel = jax.make_user_context("xla")
"""The attention kernel."""
active_precision = jax.make_user_context("float32")
"""For products that are made outside any layer."""
wide_range = jax.make_user_context(False)
"""Whether, in float16, the MLP and attention's output keep their values in float32."""
