"""Unmixing of scenes under `prior="abundance"`, with spectra that vary from pixel to pixel."""
