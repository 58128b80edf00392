"""From a study to its trained trials: planning them, feeding them, and running them."""
