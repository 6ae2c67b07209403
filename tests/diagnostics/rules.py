"""A custom rule, right or wrong by a chosen factor."""

from sparselap import Triple, custom_laplacian


def cube_rule(slope=1.0, curvature=1.0):
    @custom_laplacian
    def cube(a):
        return a**3

    @cube.deflaplacian
    def _(a):
        x, j = a.x, a.jacobian.dense_array
        second = 3 * x**2 * a.laplacian + curvature * 6 * x * (j**2).sum(0)
        return Triple(x**3, slope * 3 * x**2 * j, second)

    return cube
