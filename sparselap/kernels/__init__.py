"""This package holds all that only `kernels=True` needs: it fuses GPU kernels into a transform.

The rest of sparselap works without it. `hook.py` is the way in, and importing that imports Triton.

## Regions

A *region* is one equation that holds a part of the transformed program twice: as a plain-JAX
*body*, and as a kernel. The body defines it. It is what `jvp` and an outer transform see, and what
runs wherever the kernel does not. A kernel maps Jacobians to Jacobians and to sums over directions.
Values and Laplacians, which are small, stay in plain JAX.

The hook traces the whole walk and rewrites the resulting jaxpr. Regions arise in two ways:

- A *template* is a kernel whose algorithm is written by hand, for attention or for a determinant.
  It uses another formula than the rules do, so a rule has to mark its place during the walk. The
  body is what the usual rules would have done, and keeps their sparsity.
- A *row region* is grown from the equations that follow a dot of a dense Jacobian with weights.
  Its kernel computes those same equations, so it serves any spelling of an activation or a norm.

Either kind of kernel *inlines* the cheap equations that make its operands: a transpose, a scale or
a concatenation becomes index arithmetic, and a sparse term is made dense in registers.

A kernel's source is written for its exact sizes, once for each *tiling*, which is a choice of tile
sizes and of Triton's options. When the program is lowered, autotuning picks a tiling or the body.

## Layers

Each imports only those above it.

| Place | Its job |
|---|---|
| `verdicts.py` | The results of autotuning, which users see. |
| `codegen/` | Writing Triton source as text. |
| `runtime/` | Compiling, autotuning and launching it. Only this layer imports Triton. |
| `regions/` | The primitive of a region, and its lowering. |
| `templates/` | The rules that mark attention and determinants. |
| `fusion/` | The pass that grows row regions, and gives every region its kernel. |
| `hook.py` | Running a walk with those rules, and then that pass. |

To read a kernel, print `eqn.params["kernel"].source.codes[0].lines` for its equation in the jaxpr.
`TRITON_INTERPRET=1` runs kernels on a CPU.

## Adding a kernel

A kernel stands in for work that rules already do, so it changes no result. The two files called
`determinant.py` are the shortest example.

1. Write it. A function `source` in `codegen/` lists the tilings, and fills a `Writer` with Triton
   statements for each.
2. Mark its place. A file in `templates/` has a function `match`, which `hook.py` lists. Its rule
   asks `why_unsupported` whether a kernel can take the Jacobians, and then calls `bind_template`.
3. Test it. With the `forced` fixture, `tests/kernels/test_values.py` runs kernels in Triton's
   interpreter on ragged sizes. `test_cuda.py` and `test_machine_code.py` compile them, and
   `python -m benchmarks.h100` shows the bytes that they save.

To let kernels compute one more elementwise primitive, give it a row in `codegen/formulas.py`.
"""
