"""How training on one part of a game changes the loss on the others."""
