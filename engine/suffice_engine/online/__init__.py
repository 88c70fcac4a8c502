"""Online calibration: the server certifies the settings of `auto` on its own traffic."""
