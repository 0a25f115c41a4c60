"""The transpose of FDK's back projection operator."""

from dpt._reconstruction.fbp.backprojector import Backprojector

Splatter = Backprojector
