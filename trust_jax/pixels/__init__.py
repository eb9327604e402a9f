"""What is measured in the images, or done to them, on the host before a method's step."""
