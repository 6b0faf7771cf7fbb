"""Simulation code as it is written in NumPy. `repeat` is a plain loop, which the JAX port makes a `fori_loop`."""

import numpy as np


def repeat(count, step, *state):
    for index in range(count):
        step(index, *state)


_TERMS = np.random.default_rng(1).uniform(0.1, 1, (6, 6, 4)).tolist()


def equation_of_state(salt, heat, pressure):
    """A ratio of two polynomials, and its derivative by the temperature."""
    root, t, p = np.sqrt(salt), heat * 0.025, pressure * 1e-4

    def horner(terms, x):
        total = terms[-1]
        for term in terms[-2::-1]:
            total = term + x * total
        return total

    by_heat = [horner([horner(terms, p) for terms in _TERMS[i][: 6 - i]], root) for i in range(6)]
    below = [horner([horner(terms[::-1], p) for terms in _TERMS[5 - i][: 5 - i]], root) for i in range(5)]
    top, bottom = horner(by_heat, t), 1.0 + horner(below, t)
    top_slope = horner([i * term for i, term in enumerate(by_heat)][1:], t)
    bottom_slope = horner([i * term for i, term in enumerate(below)][1:], t)
    slope = (top_slope * bottom - top * bottom_slope) / (bottom * bottom)
    return slope * np.log(1.0 + p * top / bottom) + 0.5 * slope**2 / np.sqrt(bottom)


def ocean_mixing(wet, heat, salt, dx, dy, dz, kappa, slopes_x, slopes_y, k_xx, k_yy, k_zz):
    """Slopes of density surfaces on the faces of a staggered grid, tapered and summed over each face's four triads."""
    by_heat = wet * (-0.17 - 0.01 * (heat[..., 0] - 9.85) * (1 + 1e-5 * np.abs(dz)))
    by_salt = wet * 0.79
    gradients = []
    for field in (heat[..., 0], salt[..., 0]):
        along_x, along_y, along_z = np.zeros_like(kappa), np.zeros_like(kappa), np.zeros_like(kappa)
        along_x[:-1] = wet[:-1] * (field[1:] - field[:-1]) / (dx[:-1, None, None] * dy[None, :, None])
        along_y[:, :-1] = wet[:, :-1] * (field[:, 1:] - field[:, :-1]) / dy[None, :-1, None]
        along_z[:, :, :-1] = wet[:, :, :-1] * (field[:, :, 1:] - field[:, :, :-1]) / dz[None, None, :-1]
        gradients.append((along_x, along_y, along_z))

    def density_gradient(axis, cell, face):
        return by_heat[cell] * gradients[0][axis][face] + by_salt[cell] * gradients[1][axis][face]

    def taper(slope):
        return 0.5 * (1.0 + np.tanh((1e-3 - np.abs(slope)) / 1e-3))

    def window(x, y, z):
        return np.s_[2 + x : len(dx) - 2 + x, 2 + y : len(dy) - 2 + y, z]

    inside = window(0, 0, np.s_[:])
    for axis, slopes, total in ((0, slopes_x, k_xx), (1, slopes_y, k_yy)):
        beside = window(1 - axis, axis, np.s_[:])
        mixing = np.zeros_like(kappa)
        mixing[inside] = 0.5 * (kappa[inside] + kappa[beside])
        weighted = np.zeros_like(kappa[inside])
        for up in range(2):
            levels, faces = np.s_[1 - up :], np.s_[: None if up else -1]
            for side in range(2):
                shift = side * (1 - axis), side * axis
                cell, here = window(*shift, levels), window(0, 0, levels)
                slope = -density_gradient(axis, cell, here) / (
                    np.minimum(0.0, density_gradient(2, cell, window(*shift, faces))) - 1e-20
                )
                share = taper(slope)
                weighted[:, :, levels] += dz[None, None, faces] * wet[here] * np.maximum(50.0, mixing[here] * share)
                slopes[(*here, side, up)] = share * slope * wet[here]
        total[inside] = weighted / (4.0 * dz[None, None, :])

    here, summed = window(0, 0, np.s_[:-1]), np.zeros_like(kappa[window(0, 0, np.s_[:-1])])
    for up in range(2):
        levels = np.s_[up : None if up else -1]
        cell = window(0, 0, levels)
        vertical = np.minimum(0.0, density_gradient(2, cell, here)) - 1e-20
        for axis, widths in ((0, dx[2:-2, None, None]), (1, dy[None, 2:-2, None])):
            for side in range(2):
                slope = -density_gradient(axis, cell, window((side - 1) * (1 - axis), (side - 1) * axis, levels))
                slope /= vertical
                summed += widths * kappa[here] * taper(slope) * slope**2 * wet[here]
    k_zz[here] = summed / (4 * dx[2:-2, None, None])
    k_zz[2:-2, 2:-2, -1] = 0.0


def turbulence(energy, u, v, wet, kappa, forcing, length, dx, dz, bottom):
    """Implicit vertical diffusion by the Thomas algorithm, then horizontal diffusion and limited advection."""
    old, levels = energy[..., 0], len(dz)
    lower, upper = np.zeros_like(old[2:-2, 2:-2]), np.zeros_like(old[2:-2, 2:-2])
    exchange = 0.5 * (kappa[2:-2, 2:-2, :-1] + kappa[2:-2, 2:-2, 1:]) / dz[None, None, 1:]
    lower[:, :, 1:] = -exchange / dz[None, None, 1:]
    upper[:, :, :-1] = -exchange / dz[None, None, :-1]
    diagonal = 1 - lower - upper + 0.7 * np.sqrt(np.maximum(0.0, old[2:-2, 2:-2])) / length[2:-2, 2:-2]
    water = np.arange(levels)[None, None, :] >= bottom[2:-2, 2:-2, None]
    lower, upper, diagonal = water * lower, water * upper, np.where(water, diagonal, 1.0)
    right = water * (old[2:-2, 2:-2] + forcing[2:-2, 2:-2])

    def eliminate(index, diagonal, right):
        factor = lower[..., index + 1] / diagonal[..., index]
        diagonal[..., index + 1] += -factor * upper[..., index]
        right[..., index + 1] += -factor * right[..., index]

    def substitute(index, solved):
        k = levels - 2 - index
        solved[..., k] = (right[..., k] - upper[..., k] * solved[..., k + 1]) / diagonal[..., k]

    repeat(levels - 1, eliminate, diagonal, right)
    solved = np.empty_like(right)
    solved[..., -1] = right[..., -1] / diagonal[..., -1]
    repeat(levels - 1, substitute, solved)
    energy[2:-2, 2:-2, :, 1] = np.where(water, solved, energy[2:-2, 2:-2, :, 1])
    is_negative = energy[2:-2, 2:-2, -1, 1] < 0.0
    correction = np.where(is_negative, -0.5 * energy[2:-2, 2:-2, -1, 1] * dz[-1], 0.0)
    energy[2:-2, 2:-2, -1, 1] = np.maximum(0.0, energy[2:-2, 2:-2, -1, 1])

    def limited_flux(speed, before, left, right, after, is_open):
        jump = (right - left) * is_open
        ratio = np.where(speed > 0.0, left - before, after - right) / np.where(np.abs(jump) < 1e-20, 1e-20, jump)
        limiter = np.maximum(0.0, np.maximum(np.minimum(1.0, 2 * ratio), np.minimum(2.0, ratio)))
        return speed * (left + right) * 0.5 - np.abs(speed) * ((1.0 - limiter) + np.abs(speed) * limiter) * jump * 0.5

    east, north = np.zeros_like(old), np.zeros_like(old)
    east[:-1] = 0.1 * (old[1:] - old[:-1]) / dx[:-1, None, None] * wet[:-1]
    north[:, :-1] = 0.1 * (old[:, 1:] - old[:, :-1]) * wet[:, :-1]
    east[1:-2] -= limited_flux(u[1:-2], old[:-3], old[1:-2], old[2:-1], old[3:], wet[1:-2] * wet[2:-1])
    north[:, 1:-2] -= limited_flux(
        v[:, 1:-2], old[:, :-3], old[:, 1:-2], old[:, 2:-1], old[:, 3:], wet[:, 1:-2] * wet[:, 2:-1]
    )
    energy[2:-2, 2:-2, :, 1] += wet[2:-2, 2:-2] * (
        (east[2:-2, 2:-2] - east[1:-3, 2:-2]) / dx[2:-2, None, None] + (north[2:-2, 2:-2] - north[2:-2, 1:-3])
    )
    return correction


def jacobi(a, b, steps):
    def step(index, a, b):
        b[1:-1, 1:-1] = 0.2 * (a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])
        a[1:-1, 1:-1] = 0.2 * (b[1:-1, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:] + b[2:, 1:-1] + b[:-2, 1:-1])

    repeat(steps, step, a, b)


def heat_in_3d(a, b, steps):
    def step(index, a, b):
        for old, new in ((a, b), (b, a)):
            middle = old[1:-1, 1:-1, 1:-1]
            new[1:-1, 1:-1, 1:-1] = (
                0.125 * (old[2:, 1:-1, 1:-1] - 2.0 * middle + old[:-2, 1:-1, 1:-1])
                + 0.125 * (old[1:-1, 2:, 1:-1] - 2.0 * middle + old[1:-1, :-2, 1:-1])
                + 0.125 * (old[1:-1, 1:-1, 2:] - 2.0 * middle + old[1:-1, 1:-1, :-2])
                + middle
            )

    repeat(steps, step, a, b)


def fdtd(ex, ey, hz, source):
    def step(index, ex, ey, hz):
        ey[0, :] = source[index]
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])

    repeat(len(source), step, ex, ey, hz)


def cavity_flow(u, v, p, steps, sweeps):
    """A lid drives the flow in a box. Each step relaxes the pressure several times."""
    h, dt, viscosity = 2 / len(u), 0.1 / len(u) ** 2, 0.1

    def across(f):
        return (f[1:-1, 2:] - f[1:-1, :-2]) / (2 * h)

    def down(f):
        return (f[2:, 1:-1] - f[:-2, 1:-1]) / (2 * h)

    def step(index, u, v, p):
        un, vn, source = u.copy(), v.copy(), np.zeros_like(p)
        source[1:-1, 1:-1] = (across(u) + down(v)) / dt - across(u) ** 2 - 2 * down(u) * across(v) - down(v) ** 2

        def relax(index, p):
            pn = p.copy()
            neighbours = (pn[1:-1, 2:] + pn[1:-1, :-2]) * h**2 + (pn[2:, 1:-1] + pn[:-2, 1:-1]) * h**2
            p[1:-1, 1:-1] = neighbours / (4 * h**2) - h**2 / 4 * source[1:-1, 1:-1]
            p[:, -1] = p[:, -2]
            p[0, :] = p[1, :]
            p[:, 0] = p[:, 1]
            p[-1, :] = 0

        repeat(sweeps, relax, p)
        for f, old, push, lid in ((u, un, across(p), 1), (v, vn, down(p), 0)):
            middle = old[1:-1, 1:-1]
            f[1:-1, 1:-1] = (
                middle
                - un[1:-1, 1:-1] * dt / h * (middle - old[1:-1, :-2])
                - vn[1:-1, 1:-1] * dt / h * (middle - old[:-2, 1:-1])
                - dt * push
                + viscosity * dt / h**2 * (old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1] - 4 * middle)
            )
            f[0, :] = 0
            f[:, 0] = 0
            f[:, -1] = 0
            f[-1, :] = lid

    repeat(steps, step, u, v, p)


def horizontal_diffusion(field, out, strength):
    laplacian = 4.0 * field[1:-1, 1:-1] - (field[2:, 1:-1] + field[:-2, 1:-1] + field[1:-1, 2:] + field[1:-1, :-2])
    east = laplacian[1:, 1:-1] - laplacian[:-1, 1:-1]
    east = np.where(east * (field[2:-1, 2:-2] - field[1:-2, 2:-2]) > 0, 0, east)
    north = laplacian[1:-1, 1:] - laplacian[1:-1, :-1]
    north = np.where(north * (field[2:-2, 2:-1] - field[2:-2, 1:-2]) > 0, 0, north)
    out[...] = field[2:-2, 2:-2] - strength * (east[1:] - east[:-1] + north[:, 1:] - north[:, :-1])


def softmax(x):
    powers = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return powers / np.sum(powers, axis=-1, keepdims=True)


def sweep(tendency, u, wind):
    """Implicit advection along the last axis: down through the planes, and up again."""
    levels = u.shape[-1]
    c, d = np.zeros_like(u), np.zeros_like(u)

    def down(index, c, d):
        k = index + 1
        below = -0.25 * (wind[1:, :, k] + wind[:-1, :, k])
        above = 0.25 * (wind[1:, :, k + 1] + wind[:-1, :, k + 1])
        explicit = -0.5 * below * (u[:, :, k - 1] - u[:, :, k]) - 0.5 * above * (u[:, :, k + 1] - u[:, :, k])
        scale = 1.0 / (3.0 - 0.5 * below - 0.5 * above - c[:, :, k - 1] * 0.5 * below)
        c[:, :, k] = 0.5 * above * scale
        d[:, :, k] = (3.0 * u[:, :, k] + tendency[:, :, k] + explicit - d[:, :, k - 1] * 0.5 * below) * scale

    def up(index, d, tendency):
        k = levels - 2 - index
        d[:, :, k] = d[:, :, k] - c[:, :, k] * d[:, :, k + 1]
        tendency[:, :, k] = 0.15 * (d[:, :, k] - u[:, :, k])

    repeat(levels - 2, down, c, d)
    repeat(levels - 1, up, d, tendency)


def floyd_warshall(path, count):
    def step(k, path):
        path[:] = np.minimum(path[:], np.add.outer(path[:, k], path[k, :]))

    repeat(count, step, path)


def mandelbrot(c, steps):
    def step(index, z, escapes):
        inside = np.less(abs(z), 2.0)
        escapes[inside] = index
        z[inside] = z[inside] ** 2 + c[inside]

    z, escapes = np.zeros(c.shape, c.dtype), np.zeros(c.shape, np.int64)
    repeat(steps, step, z, escapes)
    return escapes


def n_body(position, velocity, mass, steps):
    def step(index, position, velocity):
        x, y, z = position[:, 0:1], position[:, 1:2], position[:, 2:3]
        dx, dy, dz = x.T - x, y.T - y, z.T - z
        pull = dx**2 + dy**2 + dz**2 + 0.01
        pull[pull > 0] = pull[pull > 0] ** -1.5
        velocity += 1e-3 * np.hstack([(dx * pull) @ mass, (dy * pull) @ mass, (dz * pull) @ mass])
        position += 1e-3 * velocity

    repeat(steps, step, position, velocity)
