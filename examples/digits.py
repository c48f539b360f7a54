"""Classifies scikit-learn's handwritten digits. Only the lines with `strategy` differ from plain Keras.

python examples/digits.py
heteps run --cluster examples/lab.yaml examples/digits.py
"""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import heteps

images, labels = load_digits(return_X_y=True)
x, test_x, y, test_y = train_test_split(images / 16, labels, test_size=0.2, random_state=0)

strategy = heteps.Strategy()
with strategy.scope():
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(256, activation="relu"),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(optimizer="adam", loss="sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, batch_size=64, epochs=20)

if strategy.is_chief:
    _, accuracy = model.evaluate(test_x, test_y, verbose=0)
    model.save("digits.keras")
    print(f"Test accuracy {accuracy:.1%}. Saved digits.keras.")
