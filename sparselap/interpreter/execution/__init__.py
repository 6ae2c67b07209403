"""Where and in which parts a walk runs: windows, devices, platforms and kernels' regions."""
