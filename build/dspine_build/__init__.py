"""`dspine-build`: export, engine compilation and the bundle."""
