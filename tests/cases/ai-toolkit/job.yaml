job: extension
config:
  name: heron
  process:
    - type: sd_trainer
      training_folder: output
      device: cuda:0
      trigger_word: h3ron
      network: {type: lora, linear: 4, linear_alpha: 2}
      save: {dtype: float32, save_every: 2, max_step_saves_to_keep: 2}
      datasets:
        - folder_path: photos
          caption_ext: txt
          caption_dropout_rate: 0.05
          cache_latents_to_disk: true
          resolution: [32, 64]
      train:
        batch_size: 1
        gradient_accumulation: 2
        steps: 3
        noise_scheduler: flowmatch
        optimizer: adamw
        optimizer_params: {weight_decay: 1e-4}
        lr: 1e-3
        ema_config: {use_ema: true, ema_decay: 0.99}
      model: {name_or_path: black-forest-labs/FLUX.1-dev, is_flux: true}
      sample:
        sample_every: 250
        width: 32
        height: 32
        prompts: ["[trigger] on a roof, by [name]"]
        neg: ""
        seed: 7
        walk_seed: true
        guidance_scale: 4
        sample_steps: 2
meta: {name: "[name]", version: "1.0"}
