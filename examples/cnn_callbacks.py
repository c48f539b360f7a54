"""A CNN with batch normalisation, dropout and callbacks, on scikit-learn's digits.

heteps run --cluster examples/lab.yaml examples/cnn_callbacks.py FOLDER
"""

import sys
from pathlib import Path

import keras
from keras import callbacks, layers
from sklearn.datasets import load_digits

import heteps

folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
images, labels = load_digits(return_X_y=True)

strategy = heteps.Strategy()
with strategy.scope():
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(32, 3, activation="relu"),
            layers.BatchNormalization(momentum=0.9),
            layers.Conv2D(64, 3, activation="relu"),
            layers.Flatten(),
            layers.Dropout(0.3),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile("adamw", "sparse_categorical_crossentropy", metrics=["accuracy"])

history = model.fit(
    images.reshape(-1, 8, 8, 1) / 16,
    labels,
    batch_size=32,
    epochs=20,
    validation_split=0.2,
    callbacks=[
        callbacks.EarlyStopping(patience=4, restore_best_weights=True),
        callbacks.ReduceLROnPlateau(patience=2, factor=0.5),
        callbacks.ModelCheckpoint(folder / "best.keras", save_best_only=True),
        callbacks.CSVLogger(folder / "log.csv"),
    ],
)
if strategy.is_chief:
    print(f"Validation accuracy {max(history.history['val_accuracy']):.1%}")
