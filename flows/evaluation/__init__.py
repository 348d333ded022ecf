"""What is done with a trained model: bounds, samples, latents, reports and export."""
