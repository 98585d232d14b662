"""Language models at work: what a step costs, a static batch, and requests as they come."""
