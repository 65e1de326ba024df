"""Speed up a picture classifier.

pip install ".[torch]" transformers pillow scikit-learn
python examples/pictures.py [FOLDER]  # of JPEG or PNG files; by default, parts of scikit-learn's two photographs
"""

import sys
from pathlib import Path

from PIL import Image
from transformers import pipeline

import hotlap

if sys.argv[1:]:
    files = [file for file in sorted(Path(sys.argv[1]).iterdir()) if file.suffix.lower() in (".jpg", ".jpeg", ".png")]
    pictures = [Image.open(file).convert("RGB") for file in files[:32]]
else:
    from sklearn.datasets import load_sample_images

    corners = [(top, left) for top in (0, 100, 200) for left in (0, 130, 260, 400)]
    photos = load_sample_images().images
    pictures = [Image.fromarray(photo[top : top + 224, left : left + 224]) for photo in photos for top, left in corners]

classify = pipeline("image-classification", "microsoft/resnet-50")
print(hotlap.accelerate(classify, lambda: classify(pictures)))
print(classify(pictures[-1], top_k=3))
