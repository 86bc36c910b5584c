"""The devices that ``device=`` can name. To add a card, add its record to ``DEVICES``."""

from nbsize.hardware.device import CPU, CUDA

DEVICES = {hardware.name: hardware for hardware in (CPU, CUDA)}
