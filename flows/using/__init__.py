"""What is done with a trained model: samples and grids, latents, export."""
