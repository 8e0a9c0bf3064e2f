"""The visual-concept detector of Fang et al. (2015): which caption words an image calls for."""
