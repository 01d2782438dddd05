"""One model of a study's curves, which proposes points and decides who goes on."""
