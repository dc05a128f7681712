"""HTTP: a thin module for each wire protocol, and the guards in front of them."""
