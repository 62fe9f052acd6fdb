"""The steps around the GEMMs, compiled and in torch's ops: routing, sorting, quantising."""
