"""What the consoles of a site and of the coordinator share: who may enter, how pages are made, and their look."""
