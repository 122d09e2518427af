"""How ranks sum an optimizer's gradients. One way a file."""
