"""The parts of the scripted expert. Metres, radians and the world's frame, unless a comment says otherwise."""
