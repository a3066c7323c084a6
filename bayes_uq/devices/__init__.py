"""Where arrays and work go: meshes of devices, their memory, and several hosts."""
