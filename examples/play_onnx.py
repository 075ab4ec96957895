"""Play an exported Atari agent with onnxruntime and Gymnasium's own wrappers. Nothing here imports Matinee.

pip install onnxruntime opencv-python-headless
matinee export runs/pong --onnx pong.onnx
python examples/play_onnx.py pong.onnx PongNoFrameskip-v4
"""

import argparse

import ale_py
import gymnasium
import numpy as np
import onnxruntime
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

gymnasium.register_envs(ale_py)


def play(model: onnxruntime.InferenceSession, env: gymnasium.Env, seed: int, epsilon: float) -> float:
    random = np.random.default_rng(seed)
    observation, _ = env.reset(seed=seed)
    score, over = 0.0, False
    while not over:
        (q_values,) = model.run(None, {"observations": observation[None]})
        action = random.integers(q_values.shape[1]) if random.random() < epsilon else q_values[0].argmax()
        observation, reward, terminated, truncated, _ = env.step(action)
        score, over = score + float(reward), terminated or truncated
    return score


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("env")
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--epsilon", type=float, default=0.01)
    arguments = parser.parse_args()

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # One observation at a time is too little to share out.
    model = onnxruntime.InferenceSession(arguments.model, options)
    # The wrapper skips frames, so the game must not.
    env = FrameStackObservation(AtariPreprocessing(gymnasium.make(arguments.env, frameskip=1)), 4, padding_type="zero")
    scores = [play(model, env, seed, arguments.epsilon) for seed in range(arguments.episodes)]
    print(f"score {np.mean(scores):.2f} ± {np.std(scores):.2f} over {len(scores)} episodes")
