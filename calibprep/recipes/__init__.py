"""What happens to one image: geometry, resampling, values, and where recipes come from."""
