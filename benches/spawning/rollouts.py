import sys

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

if __name__ == "__main__":
    envs = make_vec_env("CartPole-v1", int(sys.argv[1]), seed=0, vec_env_cls=SubprocVecEnv)
    model = PPO("MlpPolicy", envs, n_steps=128, n_epochs=2, seed=0, device="cpu").learn(1024)
    envs.close()
    print(sum(weights.sum().item() for weights in model.policy.parameters()))
