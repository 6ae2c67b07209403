"""A sum over a graph's edges can leave rows of very different widths, which terms hold badly.

There are two classes for such rows, with the same methods. `Hubs` holds a few rows that are known
at trace time, as a Jacobian of their own. `CooList` holds one entry for each pair of a row and a
direction, and both may be traced.

A COO list with NumPy coordinates could hold a hub too, but it must copy all of the hub's entries
for each edge that reads the hub, while `Hubs` broadcasts them. With a node that hears all 512
others, an edge softmax took 358 ms of CPU time and 276 MB as such a list, against 2 ms and 4.4 MB
as a hub. Two rounds of messages through a node linked to all 256 took 555 ms against 200 ms. The
list won where hubs are of moderate and unequal degree, since it pads nothing and stays sparse: 219
ms against 874 ms on the workload `hub-net-512`.
"""
