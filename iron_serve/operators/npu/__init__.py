"""The Ryzen AI NPU: AMD's IRON operators behind one narrow interface, on the hardware or in a simulator."""
